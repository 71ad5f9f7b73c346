"""What the panels are built from."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import ipywidgets

from workbench.api.check import CheckReport
from workbench.core.errors import UsageError
from workbench.core.tracebacks import describe
from workbench.views import html
from workbench.widgets.cell_runs import until_its_cell_runs_again
from workbench.widgets.drawings import Connection
from workbench.widgets.runner import Runner
from workbench.widgets.session import Session


def row(*children: Any, **layout: Any) -> Any:
    layout = {"flex_flow": "row wrap", "align_items": "center"} | layout
    return ipywidgets.HBox(children, layout=layout)


def labelled(kind: Any, label: str, width: int, **options: Any) -> Any:
    layout = {"width": f"{width}px", "margin": "2px 12px 2px 2px"}
    return kind(description=label, style={"description_width": "initial"}, layout=layout, **options)


def show_if(condition: object, *widgets: Any) -> None:
    for widget in widgets:
        widget.layout.display = None if condition else "none"


def menu(choices: Iterable[Any], current: Any) -> list[tuple[str, Any]]:
    """A dropdown's options, from values or (label, value) pairs, and the current value."""
    pairs = [each if isinstance(each, tuple) else (each, each) for each in choices]
    is_listed = any(value == current for _, value in pairs)
    return pairs if is_listed else [*pairs, (getattr(current, "name", str(current)), current)]


def button(runner: Runner, label: str, action: Callable[[], object]) -> Any:
    made = ipywidgets.Button(description=label, layout={"width": "auto"})
    made.on_click(runner.guarded(action))
    return made


def pending_banner(runner: Runner, subject: str) -> str:
    return html.banner("could_not_run", subject, "CHECKING" if runner.activity else "NO VERDICT")


def status_bar(runner: Runner, run: Callable[[], None], banner: Callable[[], str], on: str) -> Any:
    """The verdict, the progress and any error. `on` names more traits that `banner` reads."""
    verdict = ipywidgets.HTML(layout={"flex": "1 1 300px"}).add_class("workbench-verdict")
    doing, error = ipywidgets.HTML(), ipywidgets.HTML()
    bar = ipywidgets.IntProgress(layout={"width": "110px", "height": "14px"})
    cancel, again = button(runner, "Cancel", runner.cancel), button(runner, "Run again", run)

    def draw_progress() -> None:
        bar.max, bar.value = max(runner.progress[1], 1), runner.progress[0]
        doing.value = html.note(runner.activity)
        show_if(runner.activity, bar, cancel)
        show_if(not runner.activity, again)

    def draw_error() -> None:
        error.value = ""
        if raised := runner.error:
            words = str(raised) if isinstance(raised, UsageError) else describe(raised)
            error.value = html.panel(html.banner("failed", "", "ERROR"), html.code(words))
        show_if(raised, error)

    runner.on(f"report activity {on}", lambda: setattr(verdict, "value", html.panel(banner())))
    runner.on("activity progress", draw_progress)
    runner.on("error", draw_error)
    return ipywidgets.VBox([row(verdict, doing, bar, cancel, again, min_height="36px"), error])


class Panel(ipywidgets.VBox):
    """Takes a session to share, or the arguments of a new one. Alone, it shows its own status."""

    def __init__(self, op: Any, candidate: Any = None, **options: Any) -> None:
        super().__init__()
        self.add_class("workbench-panel")
        is_shared = isinstance(op, Session)
        self.session: Session = op if is_shared else Session(op, candidate, **options)
        session, self._owns_session = self.session, not is_shared
        self.on, self.guarded, self.button = session.on, session.guarded, partial(button, session)
        with session.lock:
            traits = "candidate is_closed"
            top = [] if is_shared else [status_bar(session, session.start, self._banner, traits)]
            self.children = [*top, *self.build(), Connection(self, session.lock)]
        if not is_shared:
            session.start()
            until_its_cell_runs_again(session.close)

    def build(self) -> Sequence[Any]:
        raise NotImplementedError

    def wait(self, timeout: float | None = None) -> CheckReport | None:
        return self.session.wait(timeout)

    def close(self) -> None:
        """Stops its session too, if that is its own."""
        if getattr(self, "_owns_session", False):
            self.session.close()
        super().close()

    def bound(self, control: Any, name: str, choices: Callable[[], Any] | None = None) -> Any:
        """A control that shows and sets one of the session's choices."""
        is_drawing = False

        def draw() -> None:
            nonlocal is_drawing
            is_drawing, value = True, getattr(self.session, name)
            try:
                if choices:
                    control.options = menu(choices(), value)
                control.value = value
            finally:
                is_drawing = False

        def choose() -> None:
            if not is_drawing:
                setattr(self.session, name, control.value)

        self.on(f"{name} names", draw)
        control.observe(self.guarded(choose), "value")
        return control

    def _banner(self) -> str:
        session, name = self.session, self.session.candidate
        if session.report is not None:
            fixed = [f"{name} is a saved version, so your edits do not change it."]
            notes = html.remarks(fixed * session.candidates[name].is_fixed)
            return html.check_banner(session.report) + notes
        if session.is_closed:
            return html.banner("could_not_run", "this widget no longer follows your code", "CLOSED")
        return pending_banner(session, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.session.layer.name!r})"
