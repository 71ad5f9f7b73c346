"""The kernels written in `%%kernel` cells, and the widgets that listen for them."""

import inspect
import weakref
from typing import Any, Protocol

from workbench.candidates.bundle import freeze_source, freeze_value
from workbench.candidates.dependencies import Dependencies, NoSource, bound_names
from workbench.candidates.pickling import fingerprint
from workbench.candidates.snapshot import Chunk
from workbench.core.errors import CouldNotRun

_UNBOUND: Any = object()


def _contents(value: Any) -> str:
    is_code = inspect.ismodule(value) or (callable(value) and not hasattr(value, "state_dict"))
    return "" if is_code or value is _UNBOUND else fingerprint(value)


class CellKernel:
    """Made just after its cell has run, even if that failed. Other cells may go on changing it."""

    def __init__(
        self, name: str, op: str | None, chunk: Chunk, namespace: dict[str, Any], cell_id: Any
    ) -> None:
        self.name, self.op, self.namespace, self.cell_id = name, op, namespace, cell_id
        self.withdrawn = ""  # Why its cell no longer defines it.
        self._chunk = chunk
        self._bound = {n: namespace.get(n, _UNBOUND) for n in (name, *bound_names(chunk.text))}
        self._contents = {n: _contents(value) for n, value in self._bound.items()}

    def is_for(self, op: str | None) -> bool:
        return op is None or self.op in (None, op)

    def binds(self, name: str, value: Any) -> bool:
        return name in self._bound and self._bound[name] is value

    def _changed(self) -> list[str]:
        """What an ordinary cell has replaced. Two kernel cells each keep their own helpers."""
        known = [*kernels.values()]
        later = known[known.index(self) + 1 :] if self in known else known

        def has_changed(name: str) -> bool:
            value = self.namespace.get(name, self._bound[name])
            if value is self._bound[name]:
                return _contents(value) != self._contents[name]
            return not any(kernel.binds(name, value) for kernel in later)

        return list(filter(has_changed, self._bound))

    def current(self) -> Any:
        """A snapshot of the cell, or the object to freeze if another cell has changed it."""
        changed = self._changed()
        if self.name in changed:
            return self.namespace.get(self.name, self._bound[self.name])
        if self.withdrawn:
            raise CouldNotRun(self.withdrawn)
        function = self._bound[self.name]
        if changed and callable(function):
            return function
        dependencies = Dependencies(self.namespace)
        dependencies.files[self._chunk.filename] = "\n" * (self._chunk.line - 1) + self._chunk.text
        try:
            dependencies.add_chunk(self._chunk)
        except (SyntaxError, NoSource):
            if callable(function):
                return freeze_value(function, self.name)
            dependencies.chunks.append(self._chunk)
        for name in changed:  # The cell runs only in a worker, so these follow it there.
            try:
                dependencies.add_name(name)
            except NoSource:
                raise CouldNotRun(f"{name} has changed; rerun the cell of {self.name}") from None
        return freeze_source(self.name, dependencies)


class Listener(Protocol):
    @property
    def op(self) -> str | None:
        """The name of the layer that it checks, if it checks one."""

    def on_kernel(self, kernel: CellKernel) -> None: ...

    def catch_up(self) -> None: ...


kernels: dict[tuple[str, str | None], CellKernel] = {}  # By name and op. The newest is last.
listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def find(name: str, op: str | None = None) -> CellKernel | None:
    found = (k for k in reversed([*kernels.values()]) if k.name == name and k.is_for(op))
    return next(found, None)


def publish(kernel: CellKernel) -> None:
    kernels.pop((kernel.name, kernel.op), None)
    kernels[kernel.name, kernel.op] = kernel
    for listener in [*listeners]:
        listener.on_kernel(kernel)
