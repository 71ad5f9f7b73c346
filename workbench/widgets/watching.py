"""Notices when a kernel's file, or one that it imports, is saved."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable

_POLL_SECONDS = 0.1


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_size, stat.st_ino


class Watcher:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._stamps: dict[str, tuple[int, int, int] | None] = {}
        self._on_change = weakref.WeakMethod(on_change)
        self._thread: threading.Thread | None = None

    def watch(self, paths: Iterable[str]) -> None:
        """A path keeps its stamp, so a save made just after it was read is still noticed."""
        self._stamps = {path: self._stamps.get(path) for path in paths}
        if self._stamps and not self._thread:
            self._thread = threading.Thread(target=self._poll, daemon=True)
            self._thread.start()

    def _poll(self) -> None:
        while self._look():
            time.sleep(_POLL_SECONDS)

    def _look(self) -> bool:
        on_change, stamps = self._on_change(), self._stamps
        if on_change and (now := {path: _stamp(path) for path in stamps}) != stamps:
            stamps.update(now)
            on_change()
        return on_change is not None
