"""The widgets that draw for themselves in the page."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from importlib.resources import files
from itertools import zip_longest
from typing import Any

import anywidget
import ipywidgets
import traitlets

from workbench.views.figures import Figure


def _asset(name: str) -> str:
    return (files("workbench.widgets") / name).read_text(encoding="utf-8")


class _Script(anywidget.AnyWidget):
    _esm, _css = "", _asset("drawings.css")
    owner = traitlets.Unicode().tag(sync=True)


class Drawing(ipywidgets.VBox):
    """Holds the state, which the script of the same name, as grid.js for `Grid`, draws.

    An anywidget cannot hold it: one that takes over 2 s to load, as in a page that is being
    reloaded, drops every later message.
    """

    def __init__(self) -> None:
        super().__init__(layout={"overflow": "visible"})
        source = _asset(f"{type(self).__name__.lower()}.js") + _asset("drawing.js")
        self.children = [_Script(_esm=source, owner=self.model_id)]


class Grid(Drawing):
    cases: Any = traitlets.List().tag(sync=True)
    selected = traitlets.Int(-1).tag(sync=True)


class ListBox(Drawing):
    """A Select sends a position, which means another option if the list grows meanwhile."""

    options: Any = traitlets.List().tag(sync=True)  # As (label, value).
    value = traitlets.Int(None, allow_none=True).tag(sync=True)


class Connection(Drawing):
    """Keeps a page from showing a panel's old state, after a reload or once the kernel is gone."""

    def __init__(self, panel: Any, lock: AbstractContextManager[Any]) -> None:
        super().__init__()
        self.add_class("workbench-connection")
        self._panel, self._lock = panel, lock
        self.on_msg(self._send_again)

    def _send_again(self, *_: object) -> None:
        """A page that is loading misses what is sent between its request and its first drawing."""
        with self._lock:
            widgets = [self._panel]
            for widget in widgets:
                widget.send_state()
                widget.layout.send_state()
                children = () if isinstance(widget, Drawing) else getattr(widget, "children", ())
                # A panel inside this one asks for itself.
                widgets += [each for each in children if "workbench-panel" not in each._dom_classes]


class Plot(Drawing):
    """Drawn by the page's own copy of plotly.js. A FigureWidget would send 5 MB of it each time."""

    figure: Any = traitlets.Dict(None, allow_none=True).tag(sync=True)

    def __init__(self, on_zoom: Callable[..., None] = lambda rows, columns: None) -> None:
        super().__init__()
        self._on_zoom = on_zoom
        self.on_msg(self._on_message)

    def _on_message(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        if "needs" in message:  # Outside JupyterLab, the page has no copy.
            self.send({}, [(files("plotly") / "package_data" / "plotly.min.js").read_bytes()])
        else:
            self._on_zoom(**message)


def show_figures(plots: Iterable[Plot], figures: Iterable[Figure]) -> None:
    """A plot for which there is no figure is cleared."""
    for plot, figure in zip_longest(plots, figures):
        plot.figure = figure


def plotly_loader() -> Any:
    """An empty, hidden figure, which makes JupyterLab load its copy."""
    empty: dict[str, Any] = {"application/vnd.plotly.v1+json": {"data": [], "layout": {}}}
    outputs = ({"output_type": "display_data", "data": empty, "metadata": {}},)
    return ipywidgets.Output(outputs=outputs, layout={"display": "none"})
