"""Follows the cells that run. One that fails leaves its old functions defined."""

import contextlib
import inspect
import re
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython

from workbench.candidates import cells
from workbench.candidates.dependencies import innermost_function
from workbench.candidates.snapshot import Snapshot
from workbench.core.errors import CouldNotRun

DEFINITION = re.compile(r"^def\s+(\w+)", re.MULTILINE)
_left_behind: dict[str, tuple[dict[str, Any], Any]] = {}  # A name's namespace, and its old value.


def running_cell(shell: Any) -> str | None:
    """Its id, which stays the same through edits. Only a notebook's front end sends one."""
    request = getattr(shell, "parent_header", None) or {}
    return request.get("metadata", {}).get("cellId")


def until_its_cell_runs_again(close: Callable[[], None]) -> None:
    """Running a widget's cell again replaces the widget, so the old one must stop working."""
    shell: Any = get_ipython()
    if not (cell := running_cell(shell)):
        return

    def before_a_cell(info: Any) -> None:
        if info.cell_id == cell:
            shell.events.unregister("pre_run_cell", before_a_cell)
            close()

    shell.events.register("pre_run_cell", before_a_cell)


def follow_cells(shell: Any) -> None:
    """Has every widget catch up after each cell, before the next one can read a verdict."""

    def after_a_cell(result: Any) -> None:
        text = getattr(getattr(result, "info", None), "raw_cell", "")
        for name in DEFINITION.findall(text):
            _left_behind.pop(name, None)
            if not result.success and _differs(value := shell.user_ns.get(name), text):
                _left_behind[name] = (shell.user_ns, value)
        with contextlib.ExitStack() as each:  # An error in one widget must not leave another stale.
            for listener in [*cells.listeners]:
                each.callback(listener.catch_up)

    if not getattr(shell, "_is_followed_by_workbench", False):
        shell._is_followed_by_workbench = True
        shell.events.register("post_run_cell", after_a_cell)


def _differs(value: Any, text: str) -> bool:
    if function := innermost_function(value):
        with contextlib.suppress(OSError):
            return inspect.getsource(function).strip() not in text
    return False


def require_current(snapshot: Snapshot) -> None:
    for name, (namespace, value) in [*_left_behind.items()]:
        function = innermost_function(value)
        if namespace.get(name) is not value or not function:
            continue
        filename = function.__code__.co_filename
        texts = [chunk.text for chunk in snapshot.chunks if chunk.filename == filename]
        texts += [snapshot.files.get(filename, "")] if snapshot.pickled else []
        if name in DEFINITION.findall("\n".join(texts)):
            raise CouldNotRun(f"the cell that redefines {name} failed; fix it and run it again")
