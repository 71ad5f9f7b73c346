"""The candidates that a session offers, and a watch on the files of the chosen one."""

import os
from collections.abc import Callable

from workbench.candidates.freezing import Candidate, freeze, name_of
from workbench.candidates.snapshot import Snapshot
from workbench.errors import CouldNotRun
from workbench.widgets.watching import Watcher


class Offers(dict[str, Candidate]):
    def __init__(self, on_edit: Callable[[], None]) -> None:
        self._watcher = Watcher(on_edit)

    def add(self, candidate: Candidate, name: str | None = None) -> str:
        if isinstance(candidate, str | os.PathLike):
            name, candidate = name or str(candidate), str(candidate)
            if ":" in candidate:  # The notebook may change its folder later.
                candidate = os.path.abspath(os.path.expanduser(candidate))
        else:
            name, candidate = name or name_of(candidate), freeze(candidate)
        self[name] = candidate
        return name

    def freeze_and_watch(self, name: str) -> Snapshot | None:
        candidate = self[name]
        file = candidate.rpartition(":")[0] if isinstance(candidate, str) else ""
        try:
            snapshot = freeze(candidate)
        except CouldNotRun:  # The check will say why.
            snapshot = None
        self._watcher.watch([file, *(snapshot.files if snapshot else ())] if file else ())
        return snapshot

    def stop_watching(self) -> None:
        self._watcher.watch(())
