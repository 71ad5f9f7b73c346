"""What the panels are built from."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets

from workbench.api.check import CheckReport
from workbench.core.errors import UsageError
from workbench.core.tracebacks import describe
from workbench.views import html
from workbench.widgets.drawings import Connection
from workbench.widgets.lifetime import until_its_cell_runs_again
from workbench.widgets.session import Session


def row(*children: Any, **layout: Any) -> Any:
    return ipywidgets.HBox(
        children, layout={"flex_flow": "row wrap", "align_items": "center"} | layout
    )


def labelled(kind: Any, label: str, width: int, **options: Any) -> Any:
    style, layout = (
        {"description_width": "initial"},
        {"width": f"{width}px", "margin": "2px 12px 2px 2px"},
    )
    return kind(description=label, style=style, layout=layout, **options)


def error_html(error: Exception) -> str:
    words = str(error) if isinstance(error, UsageError) else describe(error)
    return html.panel(html.banner("failed", "", "ERROR"), html.code(words))


class Panel(ipywidgets.VBox):
    """Takes a session to share, or the arguments of a new one. Alone, it shows its own status."""

    def __init__(self, op: Any, candidate: Any = None, **options: Any) -> None:
        super().__init__()
        self.add_class("workbench-panel")
        is_shared = isinstance(op, Session)
        self.session: Session = op if is_shared else Session(op, candidate, **options)
        with self.session.runner.lock:
            status = [] if is_shared else [self._status()]
            self.children = [*status, *self.build(), Connection(self, self.session.runner.lock)]
        self._owns_session = not is_shared
        if not is_shared:
            self.session.start()
            until_its_cell_runs_again(self.session.close)

    def build(self) -> Sequence[Any]:
        raise NotImplementedError

    def wait(self, timeout: float | None = None) -> CheckReport | None:
        return self.session.wait(timeout)

    def close(self) -> None:
        """Stops its session too, if that is its own."""
        if getattr(self, "_owns_session", False):
            self.session.close()
        super().close()

    def guarded(self, callback: Callable[[], object]) -> Callable[..., None]:
        """In a browser, a callback's error would reach only the log. This shows it too."""

        def run(*_: object) -> None:
            try:
                callback()
            except Exception as error:
                self.session.fail(error)
                raise

        return run

    def on(self, names: str, draw: Callable[[], object]) -> None:
        self.session.observe(self.guarded(draw), names.split())
        draw()

    def button(self, label: str, action: Callable[[], object]) -> Any:
        button = ipywidgets.Button(description=label, layout={"width": "auto"})
        button.on_click(self.guarded(action))
        return button

    def bound(
        self, control: Any, name: str, choices: Callable[[], Sequence[Any]] | None = None
    ) -> Any:
        """A control that shows and sets one of the session's choices."""
        is_drawing = False

        def draw() -> None:
            nonlocal is_drawing
            is_drawing, value = True, getattr(self.session, name)
            try:
                if choices:
                    pairs = [c if isinstance(c, tuple) else (c, c) for c in choices()]
                    control.options = pairs + [(value, value)] * all(v != value for _, v in pairs)
                control.value = value
            finally:
                is_drawing = False

        def choose() -> None:
            if not is_drawing:
                setattr(self.session, name, control.value)

        self.on(f"{name} names", draw)
        control.observe(self.guarded(choose), "value")
        return control

    def _status(self) -> Any:
        session = self.session
        verdict, error, doing = (ipywidgets.HTML() for _ in range(3))
        verdict.add_class("workbench-verdict")
        bar = ipywidgets.IntProgress(layout={"width": "110px", "height": "14px"})
        cancel, again = (
            self.button("Cancel", session.cancel),
            self.button("Run again", session.start),
        )

        def draw_verdict() -> None:
            if (report := session.report) is not None:
                words = html.check_banner(report)
                if session.candidates[session.candidate].is_fixed:
                    words += html.remarks(
                        [f"{session.candidate} is a kept version: edits do not reach it."]
                    )
            elif session.is_closed:
                words = html.banner("could_not_run", "it follows the code no further", "CLOSED")
            else:
                label = "CHECKING" if session.activity else "NO VERDICT"
                words = html.banner("could_not_run", session.candidate, label)
            verdict.value = html.panel(words)

        def draw_progress() -> None:
            bar.max, bar.value = max(session.progress[1], 1), session.progress[0]
            doing.value = html.panel(html.remarks([session.activity]))
            for part in (bar, cancel):
                part.layout.display = None if session.activity else "none"
            again.layout.display = "none" if session.activity else None

        def draw_error() -> None:
            error.value = error_html(session.error) if session.error else ""
            error.layout.display = None if session.error else "none"

        self.on("report activity candidate is_closed", draw_verdict)
        self.on("activity progress", draw_progress)
        self.on("error", draw_error)
        verdict.layout.flex = "1 1 300px"
        return ipywidgets.VBox([row(verdict, doing, bar, cancel, again, min_height="36px"), error])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.session.layer.name!r})"
