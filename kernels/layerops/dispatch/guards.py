"""Guards on dtypes, shapes and scalars: a promoted kernel gets only calls like those checked."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

SCHEMA = {
    "dtypes": [{str: str}],
    "ranks": {str: [int]},
    "shapes": {str: [int | str]},
    "scalars": [{str: str | list}],
}


class TensorType(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device


# Each leaf of a call's arguments, by name: a tensor's type, a finite float, or else its text.
Call = tuple[tuple[str, TensorType | float | str], ...]


def describe(named: Iterable[tuple[str, Any]]) -> Call:
    leaves: list[Any] = []
    for name, value in named:
        if isinstance(value, Tensor):
            leaves.append((name, TensorType(value.dtype, value.shape, value.device)))
        elif isinstance(value, float) and math.isfinite(value):
            leaves.append((name, float(value)))
        elif isinstance(value, list | tuple | dict) and value:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            leaves += describe((f"{name}[{key!r}]", item) for key, item in items)
        else:
            leaves.append((name, _text(value)))
    return tuple(leaves)


def _text(value: Any) -> str:
    """The same in every process, which an address is not."""
    if inspect.isfunction(value) and "<" not in value.__qualname__:
        return f"{value.__module__}.{value.__qualname__}"
    if type(value).__repr__ is object.__repr__ and hasattr(value, "__dict__"):
        return f"{type(value).__name__}({vars(value)})"
    return repr(value)


def _tensors(call: Call) -> dict[str, TensorType]:
    return {name: leaf for name, leaf in call if isinstance(leaf, TensorType)}


def _scalars(call: Call) -> dict[str, float | str]:
    return {name: leaf for name, leaf in call if not isinstance(leaf, TensorType)}


def _dtypes(call: Call) -> dict[str, str]:
    return {name: str(t.dtype).removeprefix("torch.") for name, t in _tensors(call).items()}


@dataclass(frozen=True)
class Guards:
    dtypes: list[dict[str, str]]  # Each combination that passed.
    ranks: dict[str, list[int]]
    # For a layer of the user's own: a fixed size, or a name that equal sizes share.
    shapes: dict[str, list[int | str]]
    # Each combination that passed, with a float as the least and the most that did.
    scalars: list[dict[str, Any]]

    @classmethod
    def of(cls, calls: Sequence[Call], with_shapes: bool) -> "Guards":
        dtypes = list({str(each): each for each in map(_dtypes, calls)}.values())
        ranks: dict[str, list[int]] = {}
        for call in calls:
            for name, tensor in _tensors(call).items():
                ranks[name] = sorted({*ranks.get(name, ()), len(tensor.shape)})
        shapes = dict(_shapes([*map(_tensors, calls)])) if with_shapes else {}
        return cls(dtypes, ranks, shapes, _ranges(map(_scalars, calls)))

    def includes(self, call: Call) -> bool:
        tensors, scalars = _tensors(call), _scalars(call)
        return (
            _dtypes(call) in self.dtypes
            and all(len(tensor.shape) in self.ranks[name] for name, tensor in tensors.items())
            and self._has_shapes(tensors)
            and any(_is_within(scalars, each) for each in self.scalars)
        )

    def _has_shapes(self, tensors: Mapping[str, TensorType]) -> bool:
        sizes: dict[str, int] = {}
        return all(
            size == (sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
            for name, axes in self.shapes.items()
            for axis, size in zip(axes, tensors[name].shape)
        )


def _shapes(calls: Sequence[Mapping[str, TensorType]]) -> Iterator[tuple[str, list[int | str]]]:
    labels: dict[tuple[int, ...], str] = {}

    def size_or_label(sizes: tuple[int, ...], label: str) -> int | str:
        return sizes[0] if len(set(sizes)) == 1 else labels.setdefault(sizes, label)

    for name in calls[0]:
        axes = enumerate(zip(*(call[name].shape for call in calls)))
        yield name, [size_or_label(sizes, f"{name}.{axis}") for axis, sizes in axes]


def _ranges(calls: Iterable[Mapping[str, float | str]]) -> list[dict[str, Any]]:
    found: dict[frozenset[Any], dict[str, Any]] = {}
    for scalars in calls:
        floats = {name: value for name, value in scalars.items() if isinstance(value, float)}
        exact = {name: value for name, value in scalars.items() if name not in floats}
        ranges = found.setdefault(frozenset([*floats, *exact.items()]), exact)
        for name, value in floats.items():
            seen = [*ranges.get(name, ()), value]
            ranges[name] = [min(seen), max(seen)]
    return [dict(sorted(each.items())) for each in found.values()]


def _is_within(scalars: Mapping[str, float | str], covered: Mapping[str, Any]) -> bool:
    return scalars.keys() == covered.keys() and all(
        covered[name][0] <= value <= covered[name][1]
        if isinstance(value, float) and isinstance(covered[name], list)
        else value == covered[name]
        for name, value in scalars.items()
    )
