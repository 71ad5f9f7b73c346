"""The public calls, and the reports that show themselves."""

from collections.abc import Callable
from typing import Any

# For `report.lab()`. The widgets are a layer above, so `workbench` itself sets this.
make_lab: Callable[..., Any]
