"""What a caller asks of a worker, as plain data. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workbench.candidates.freezing import Candidate, freeze, freeze_value, name_of
from workbench.candidates.snapshot import Snapshot
from workbench.cases.recipe import Case
from workbench.errors import UsageError


@dataclass(frozen=True)
class Layer:
    """One of our ops by name, or a user's reference with an example call."""

    name: str
    reference: Snapshot | None = None
    example: Snapshot | None = None

    @classmethod
    def of(
        cls, op: "Candidate | Layer", example: Any = None, kwargs: Mapping[str, Any] | None = None
    ) -> "Layer":
        if isinstance(op, Layer):
            return op
        if example is None and kwargs is None:
            if isinstance(op, str) and ":" not in op:
                return cls(op)
            if getattr(op, "__module__", None) == "layerops":
                return cls(name_of(op))
            raise UsageError(
                f"{name_of(op)} is not one of our ops, so give example=(its arguments) too"
            )
        if (reference := freeze(op)).implementation:
            raise UsageError(f"an example goes with your own reference; {op!r} makes its own cases")
        if not isinstance(example, Snapshot):
            if isinstance(example, Mapping):
                example, kwargs = (), {**example, **(kwargs or {})}
            elif not isinstance(example, tuple | list):
                example = () if example is None else (example,)
            example = freeze_value((tuple(example), dict(kwargs or {})), "the example")
        return cls(reference.name, reference, example)


@dataclass(frozen=True)
class CheckRequest:
    layer: Layer
    candidate: Snapshot
    cases: tuple[Case, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    seed: int = 0
    backward: bool = False
    exhaustive: bool = False
    keep_going: bool = False
    program: tuple[int, ...] | None = None  # To debug.
