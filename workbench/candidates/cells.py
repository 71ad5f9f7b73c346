"""The kernels written in `%%kernel` cells, and who wants to hear that a cell has run."""

import weakref
from typing import Any, Protocol, runtime_checkable

from workbench.candidates.snapshot import Snapshot


@runtime_checkable
class Kernel(Protocol):
    """What is asked of a `CellKernel`, which itself reads this registry."""

    name: str
    op: str | None
    namespace: dict[str, Any]
    cell_id: Any
    withdrawn: str

    def is_for(self, op: str | None) -> bool: ...

    def binds(self, name: str, value: Any) -> bool: ...

    def freeze(self) -> Snapshot: ...


class Listener(Protocol):
    @property
    def op(self) -> str | None:
        """The name of the layer that it checks, if it checks one."""

    def on_kernel(self, kernel: Kernel) -> None: ...

    def catch_up(self) -> None: ...


kernels: dict[tuple[str, str | None], Kernel] = {}  # By name and op. The newest is last.
listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def find(name: str, op: str | None = None) -> Kernel | None:
    found = (k for k in reversed([*kernels.values()]) if k.name == name and k.is_for(op))
    return next(found, None)


def latest(name: str) -> Snapshot | None:
    """With its helpers and constants as they are now."""
    return kernel.freeze() if (kernel := find(name)) else None


def publish(kernel: Kernel) -> None:
    kernels.pop((kernel.name, kernel.op), None)
    kernels[kernel.name, kernel.op] = kernel
    for listener in [*listeners]:
        listener.on_kernel(kernel)
