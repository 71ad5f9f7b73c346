"""Takes a snapshot of whatever the user gives as a candidate."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from workbench.candidates import cells
from workbench.candidates.bundle import freeze_file, freeze_source, freeze_value
from workbench.candidates.cells import CellKernel
from workbench.candidates.dependencies import Dependencies, NoSource, defined_as, innermost_function
from workbench.candidates.snapshot import Snapshot
from workbench.core.errors import CouldNotRun
from workbench.core.tracebacks import is_users_file

Candidate = Callable[..., Any] | str | Snapshot | CellKernel
PRODUCTION = "production"  # The public function, with its own choice of implementation.


def name_of(candidate: Any) -> str:
    if isinstance(candidate, Snapshot | CellKernel):
        return candidate.name
    if isinstance(candidate, str | os.PathLike):
        return str(candidate).rpartition(":")[2]
    return getattr(candidate, "__name__", type(candidate).__name__)


def freeze(candidate: Candidate) -> Snapshot:
    if isinstance(candidate, Snapshot):
        return candidate
    if isinstance(candidate, CellKernel):
        return freeze(candidate.current())
    if isinstance(candidate, str | os.PathLike):
        text = str(candidate)
        if ":" in text or text.endswith(".py"):
            return freeze_file(text)
        return freeze(cells.find(text) or Snapshot(text, implementation=True))
    if not callable(candidate):
        raise CouldNotRun(
            f"a candidate is a callable, 'file.py:function' or an implementation's name, "
            f"not {type(candidate).__name__}"
        )
    namespace, name = defined_as(candidate) or ({}, "")
    function = innermost_function(candidate)
    if function and name and is_users_file(function.__code__.co_filename):
        with contextlib.suppress(NoSource):
            dependencies = Dependencies(namespace)
            dependencies.add_name(name)
            return freeze_source(name, dependencies)
    return freeze_value(candidate, name_of(candidate))
