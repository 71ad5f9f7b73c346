"""The kernels written in `%%kernel` cells, by name, and who is watching for new versions."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from workbench.candidates.snapshot import Snapshot


@dataclass(frozen=True)
class CellKernel:
    snapshot: Snapshot
    op: str | None
    version: int


kernels: dict[str, CellKernel] = {}
_watchers: list[weakref.WeakMethod[Callable[[CellKernel], None]]] = []


def latest(name: str) -> Snapshot | None:
    return kernels[name].snapshot if name in kernels else None


def next_version(name: str) -> int:
    return kernels[name].version + 1 if name in kernels else 1


def publish(snapshot: Snapshot, op: str | None) -> CellKernel:
    kernel = CellKernel(snapshot, op, next_version(snapshot.name))
    kernels.pop(snapshot.name, None)  # The newest is last.
    kernels[snapshot.name] = kernel
    _watchers[:] = [watcher for watcher in _watchers if watcher()]
    for watcher in _watchers:
        if notify := watcher():
            notify(kernel)
    return kernel


def watch(method: Callable[[CellKernel], None]) -> None:
    _watchers.append(weakref.WeakMethod(method))
