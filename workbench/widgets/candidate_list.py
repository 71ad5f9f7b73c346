"""A widget's candidates and op, of which it takes new snapshots whenever they may have changed."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.candidates import cells
from workbench.candidates.capture import Candidate, freeze, name_of
from workbench.candidates.dependencies import defined_as
from workbench.candidates.op_ref import OpRef
from workbench.candidates.snapshot import Snapshot
from workbench.core.errors import CouldNotRun, UsageError
from workbench.core.files import content_of
from workbench.core.tracebacks import describe, is_users_file
from workbench.widgets.cell_runs import require_current
from workbench.widgets.live_arguments import Followed


@dataclass(frozen=True)
class Frozen:
    """A candidate or a layer as it is now, or why it cannot be loaded."""

    value: Any = None
    reason: str = ""
    files: tuple[str, ...] = ()  # To watch.

    @classmethod
    def of(cls, make: Callable[[], Snapshot | OpRef], files: Iterable[str | None]) -> "Frozen":
        own = tuple(filter(None, files))
        try:
            value = make()
            for snapshot in _snapshots(value):
                require_current(snapshot)
        except (CouldNotRun, UsageError) as reason:
            return cls(None, str(reason), own)
        except Exception as error:  # The old verdict must go, whatever is in the way of a new one.
            return cls(None, describe(error), own)
        return cls(value, "", (*own, *(file for each in _snapshots(value) for file in each.files)))

    @property
    def key(self) -> tuple[str, ...]:
        """Equal for as long as a verdict holds."""
        return (self.reason, *(each.digest for each in _snapshots(self.value)))


def _snapshots(value: Snapshot | OpRef | None) -> list[Snapshot]:
    parts = (value.reference, value.example) if isinstance(value, OpRef) else (value,)
    return [part for part in parts if part]


class CandidateEntry:
    """A file's address, a `%%kernel` cell, an object of the notebook's, or a fixed version."""

    path: str | None = None  # Of a candidate that was given by its address.

    def __init__(self, candidate: Candidate) -> None:
        self.label = name_of(candidate)
        self.cell: tuple[str, str | None] | None = None  # The name and op of its `%%kernel`.
        self._imported: tuple[Any, bytes | None] = (None, None)
        if isinstance(candidate, str | os.PathLike):
            self.label = str(candidate)
            file, colon, name = self.label.rpartition(":")
            if colon:  # The notebook may change its folder later.
                self.path = os.path.abspath(os.path.expanduser(file))
            candidate = f"{self.path}:{name}" if colon else name
        self._given = Followed(None if isinstance(candidate, cells.CellKernel) else candidate)
        if isinstance(candidate, str):
            self._given.variable = None
        if kernel := candidate if isinstance(candidate, cells.CellKernel) else self.kernel():
            self.cell = (kernel.name, kernel.op)
        self.is_fixed = isinstance(candidate, Snapshot) and not candidate.implementation

    @classmethod
    def behind(cls, snapshot: Snapshot) -> "CandidateEntry":
        """The cell, file or function that still gives this very snapshot; else that, fixed."""
        name = snapshot.name
        function = getattr(sys.modules["__main__"], name, None)
        sources = (cells.find(name), function, snapshot.path and f"{snapshot.path}:{name}")
        entries = (cls(source) for source in sources if source is not None)
        return next((e for e in entries if e.frozen().key == ("", snapshot.digest)), cls(snapshot))

    def kernel(self) -> cells.CellKernel | None:
        """The `%%kernel` cell that defines it now, if one does."""
        if self.cell:
            return cells.find(*self.cell)
        if not self._given.variable:
            return None
        namespace, name = self._given.variable
        if not (kernel := cells.find(name)) or kernel.namespace is not namespace:
            return None
        return kernel if name not in namespace or kernel.binds(name, namespace[name]) else None

    def freeze(self) -> Snapshot:
        if kernel := self.kernel():
            return freeze(kernel)
        value = self._given.now()
        return freeze(self._as_saved(value) or value)

    def frozen(self) -> Frozen:
        return Frozen.of(self.freeze, [self.path])

    def _as_saved(self, value: Any) -> str | None:
        """An imported function's address, once its file is no longer what was imported."""
        namespace, name = defined_as(value) or ({}, "")
        path = namespace.get("__file__")
        if not path or not is_users_file(path) or namespace.get("__name__") == "__main__":
            return None
        if self._imported[0] is not value:
            self._imported = (value, content_of(Path(path)))
        return f"{path}:{name}" if content_of(Path(path)) != self._imported[1] else None


class OpEntry:
    """The op; or the user's reference and example, which may be edited as a candidate is."""

    def __init__(
        self,
        op: Candidate | OpRef,
        example: Any,
        kwargs: Mapping[str, Any] | None,
        world_size: int | None,
    ) -> None:
        self.first = OpRef.of(op, example, kwargs, world_size)
        self._reference = None
        self._last = self.first.reference
        if self._last and not isinstance(op, OpRef):
            self._reference = CandidateEntry(op)
            self._example = (CandidateEntry if isinstance(example, str) else Followed)(example)
            self._kwargs = Followed(kwargs)

    def freeze_reference(self) -> Snapshot:
        entry = self._reference
        # A `%%kernel` that takes the reference's name is a candidate, and no new reference.
        if entry and (entry.cell or not entry.kernel()):
            self._last = entry.freeze()
        assert self._last
        return self._last

    def _freeze(self) -> OpRef:
        if not self._reference:
            return self.first
        example = self._example
        given = example.freeze() if isinstance(example, CandidateEntry) else example.now()
        return OpRef.of(self.freeze_reference(), given, self._kwargs.now())

    def frozen(self) -> Frozen:
        parts = (self._reference, self._example) if self._reference else ()
        return Frozen.of(self._freeze, [getattr(part, "path", None) for part in parts])


class ReferenceEntry(CandidateEntry):
    """A layer's own reference, as a candidate."""

    def __init__(self, layer: OpEntry) -> None:
        super().__init__("reference")
        self._layer = layer

    def freeze(self) -> Snapshot:
        return self._layer.freeze_reference()
