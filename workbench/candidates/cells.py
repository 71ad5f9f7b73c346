"""The kernels written in `%%kernel` cells, and who wants to hear that a cell has run."""

import weakref
from abc import ABC, abstractmethod
from typing import Any, Protocol

from workbench.candidates.snapshot import Snapshot


class Kernel(ABC):
    """What is asked of a `CellKernel`, which itself reads this registry."""

    name: str
    op: str | None
    namespace: dict[str, Any]
    cell_id: Any
    withdrawn: str

    @abstractmethod
    def is_for(self, op: str | None) -> bool: ...

    @abstractmethod
    def binds(self, name: str, value: Any) -> bool: ...

    @abstractmethod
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
