"""Notices what may outdate a verdict: a cell that runs, a saved file, a change in production."""

import contextlib
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from IPython.core.getipython import get_ipython

from workbench.candidates import cells
from workbench.core.errors import UsageError
from workbench.jobs.promote.destination import OUR_PACKAGE, destination, published_packages
from workbench.widgets.cell_runs import follow_cells
from workbench.workers import environment

_POLL_SECONDS = 0.1
_TURNS_FOR_PRODUCTION = 5
Stamp = tuple[int, int, int] | None


def _stamp(path: str) -> Stamp:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_size, stat.st_ino


def stamps_of(paths: Iterable[str]) -> dict[str, Stamp]:
    return {path: _stamp(path) for path in paths}


@lru_cache(maxsize=1)
def _kernel_folders(search_path: tuple[tuple[str, Stamp], ...]) -> list[Path]:
    """The argument is the cache's key: reading the entry points opens every installed package."""
    folders = []
    for package in (*published_packages(), OUR_PACKAGE):
        with contextlib.suppress(UsageError):  # Nothing is promoted into an installed copy.
            folders.append(destination(package).folder)
    return folders


def production() -> dict[str, Stamp]:
    """The promoted kernels, manifests and tuning tables, and in a checkout our own kernels."""
    homes = _kernel_folders(tuple((folder, _stamp(folder or ".")) for folder in sys.path))
    paths = [path for home in homes for end in ("json", "py") for path in home.glob(f"*.{end}")]
    paths += (p for h in homes if h.match("layerops/promoted") for p in h.parent.rglob("*.py"))
    return stamps_of(map(str, paths))


def job_environment() -> tuple[dict[str, str], str | None]:
    """What a job takes from this process, beside its request."""
    return environment.users_variables(), environment.working_folder()


class Watcher:
    """Has its listener catch up after each cell, and when a file or production changes."""

    def __init__(self, listener: cells.Listener) -> None:
        self._listener = weakref.ref(listener)
        self._stamps: dict[str, Stamp] = {}
        self._thread: threading.Thread | None = None
        cells.listeners.add(listener)
        if shell := get_ipython():
            follow_cells(shell)

    def watch(self, paths: Iterable[str]) -> None:
        """A path keeps its stamp, so a save made just after it was read is still noticed."""
        self._stamps = {path: self._stamps.get(path) for path in paths}
        if not self._thread:
            self._thread = threading.Thread(target=self._poll, args=[production()], daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._thread = None

    def _poll(self, shipped: dict[str, Stamp]) -> None:
        for turn in itertools.count(1):
            time.sleep(_POLL_SECONDS)
            if self._thread is not threading.current_thread() or not (listener := self._listener()):
                return
            stamps, before = self._stamps, shipped
            now = stamps_of(stamps)
            shipped = shipped if turn % _TURNS_FOR_PRODUCTION else production()
            if now != stamps or shipped != before:
                stamps.update(now)
                with contextlib.suppress(Exception):  # A panel shows its own; the watch goes on.
                    listener.catch_up()
            del listener
