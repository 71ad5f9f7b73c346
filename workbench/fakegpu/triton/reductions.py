"""Reductions and scans, by the kernel's own combine function, as a tree."""

from collections.abc import Callable, Sequence

import numpy as np

from workbench.fakegpu.triton.values import Array, Undefined, Value, undefined_in

# Takes the left operands and then the right ones, as scalars; gives the combined ones.
Combine = Callable[[list[Value]], Sequence[Value]]


def _lined_up(values: Sequence[Value], axis: int) -> list[Value]:
    """With `axis` first and all the rest flattened, so that a step slices whole rows."""
    programs = max(len(a) for value in values for a in (value.data, value.undefined_lanes()))
    shape = (programs, *values[0].shape)

    def line_up(array: Array) -> Array:
        return np.moveaxis(np.broadcast_to(array, shape), axis + 1, 0).reshape(shape[axis + 1], -1)

    return [value.rearranged(shape, line_up) for value in values]


def _combined(lines: list[Value], left: slice, right: slice, combine: Combine) -> list[Value]:
    shape = lines[0].data[left].shape
    operands = [
        line.rearranged((), lambda array, side=side: array[side].reshape(-1))
        for side in (left, right)
        for line in lines
    ]
    size = shape[0] * shape[1]
    return [
        result.rearranged((), lambda array: np.broadcast_to(array, size).reshape(shape))
        for result in combine(operands)
    ]


def reduce(values: Sequence[Value], axis: int, combine: Combine) -> list[Value]:
    lines = _lined_up(values, axis)
    while len(lines[0].data) > 1:
        half = len(lines[0].data) // 2  # As a warp's shuffles pair them: not with neighbours.
        lines = _combined(lines, slice(half), slice(half, None), combine)
    shape = (*values[0].shape[:axis], *values[0].shape[axis + 1 :])
    return [line.rearranged(shape, lambda array: array.reshape(-1, *shape)) for line in lines]


def scan(values: Sequence[Value], axis: int, combine: Combine, reverse: bool) -> list[Value]:
    order = slice(None, None, -1 if reverse else 1)
    lines = [line.rearranged((), lambda array: array[order]) for line in _lined_up(values, axis)]
    dependencies = 1
    while dependencies < len(lines[0].data):
        tails = _combined(lines, slice(None, -dependencies), slice(dependencies, None), combine)
        lines = [_with_tail(line, tail, dependencies) for line, tail in zip(lines, tails)]
        dependencies *= 2
    shape = values[0].shape
    rest = (*shape[:axis], *shape[axis + 1 :])

    def restore(array: Array) -> Array:
        return np.moveaxis(array[order].reshape(shape[axis], -1, *rest), 0, axis + 1)

    return [line.rearranged(shape, restore) for line in lines]


def _with_tail(line: Value, tail: Value, start: int) -> Value:
    joined = Value(np.concatenate([line.data[:start], tail.data]))
    if undefined := undefined_in(line) or undefined_in(tail):
        head, rest = (np.broadcast_to(v.undefined_lanes(), v.data.shape) for v in (line, tail))
        joined.undefined = Undefined(np.concatenate([head[:start], rest]), undefined.origins)
    return joined
