"""The two widgets that draw for themselves in the page: the grid of cases, and a plot."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets
import traitlets

from workbench.views.figures import Figure


def _asset(name: str) -> str:
    return (files("workbench.widgets") / name).read_text(encoding="utf-8")


class Grid(anywidget.AnyWidget):
    _esm, _css = _asset("grid.js"), _asset("grid.css")
    cases: Any = traitlets.List().tag(sync=True)
    selected = traitlets.Int(-1).tag(sync=True)


class Plot(anywidget.AnyWidget):
    """Drawn by the page's own copy of plotly.js. A FigureWidget would send 5 MB of it each time."""

    _esm = _asset("plot.js")
    figure: Any = traitlets.Dict(None, allow_none=True).tag(sync=True)

    def __init__(self, on_zoom: Callable[..., None] = lambda rows, columns: None) -> None:
        super().__init__()
        self._on_zoom = on_zoom
        self.on_msg(self._on_message)

    def show(self, figure: Figure | None) -> None:
        self.figure = figure

    def _on_message(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        if "needs" in message:  # Outside JupyterLab, the page has no copy.
            self.send({}, [(files("plotly") / "package_data" / "plotly.min.js").read_bytes()])
        else:
            self._on_zoom(**message)


def plotly_loader() -> Any:
    """An empty, hidden figure, which makes JupyterLab load its copy."""
    empty: dict[str, Any] = {"application/vnd.plotly.v1+json": {"data": [], "layout": {}}}
    outputs = ({"output_type": "display_data", "data": empty, "metadata": {}},)
    return ipywidgets.Output(outputs=outputs, layout={"display": "none"})
