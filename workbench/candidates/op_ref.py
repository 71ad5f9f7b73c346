"""The op that a candidate implements, in a form that can be sent to a worker."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from workbench.candidates.bundle import freeze_value
from workbench.candidates.capture import Candidate, freeze, name_of
from workbench.candidates.snapshot import Snapshot
from workbench.core.errors import UsageError

_COLLECTIVES = ("all_reduce",)
_WORLD_SIZES = range(2, 65)


def as_arguments(
    example: Any, kwargs: Mapping[str, Any] | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), {**example, **(kwargs or {})}
    if not isinstance(example, tuple | list):
        example = () if example is None else (example,)
    return tuple(example), dict(kwargs or {})


@dataclass(frozen=True)
class OpRef:
    """One of our ops by name, or a user's reference with an example call."""

    name: str
    reference: Snapshot | None = None
    example: Snapshot | None = None
    world_size: int | None = None  # Of a collective.

    @classmethod
    def of(
        cls,
        op: "Candidate | OpRef",
        example: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        world_size: int | None = None,
    ) -> "OpRef":
        layer = cls._named(op, example, kwargs)
        if layer.reference or layer.name not in _COLLECTIVES:
            if world_size is not None:
                raise UsageError(f"world_size is for {_COLLECTIVES[0]}, not for {layer.name}")
            return layer
        if world_size is None:
            world_size = layer.world_size or _WORLD_SIZES[0]
        if type(world_size) is not int or world_size not in _WORLD_SIZES:
            low, high = _WORLD_SIZES[0], _WORLD_SIZES[-1]
            raise UsageError(f"world_size must be from {low} to {high}, not {world_size!r}")
        return replace(layer, world_size=world_size)

    @classmethod
    def _named(
        cls, op: "Candidate | OpRef", example: Any, kwargs: Mapping[str, Any] | None
    ) -> "OpRef":
        if isinstance(op, OpRef):
            return op
        if example is None and kwargs is None:
            if isinstance(op, str) and ":" not in op:
                return cls(op)
            if getattr(op, "__module__", None) in ("layerops", "layerops.collectives.entry"):
                return cls(name_of(op))
            raise UsageError(f"{name_of(op)} is not a built-in op; give example=(its arguments)")
        if (reference := freeze(op)).implementation:
            raise UsageError(f"an example goes with your own reference; {op!r} makes its own cases")
        if isinstance(example, str):  # The address of a function that makes the arguments.
            example = freeze(example)
        elif not isinstance(example, Snapshot):
            example = freeze_value(as_arguments(example, kwargs), "the example")
        return cls(reference.name, reference, example)
