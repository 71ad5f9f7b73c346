"""Reports as strict JSON."""

import dataclasses
import json
import math
from typing import Any

from workbench.cases.recipe import Case


def to_plain(value: Any) -> Any:
    """Dicts, lists and scalars. JSON has no NaN or infinity, so those become strings."""
    if isinstance(value, Case):
        return str(value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        names += [name for name, member in vars(type(value)).items() if type(member) is property]
        return {name: to_plain(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    return json.dumps(to_plain(value), indent=2, allow_nan=False)
