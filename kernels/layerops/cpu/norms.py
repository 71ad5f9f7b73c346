"""The kernel of every norm. While one row is scaled and written, the next is read and summed."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from numba import float64, int64, types

from layerops.cpu.jit import Variants, compile_entry, inlined, variant
from layerops.cpu.pointers import on_stack, read
from layerops.cpu.tensors import have_one_shape, is_contiguous, rows_of
from layerops.cpu.threads import for_rows, prepare_output
from layerops.cpu.vectors import FLOAT32, ITEMSIZES, LANES, load, splat, store, total

RMS, GEMMA, FUSED_ADD, LAYER = range(4)
_ARGUMENTS = types.Tuple((*[int64] * 8, float64))


@inlined
def _input(KIND: int, X: int, x: int, residual: int, at: int, count: int | None) -> Any:
    value = load(X, X, x, at, count)
    return value + load(X, X, residual, at, count) if KIND == FUSED_ADD else value


@inlined
def _term(KIND: int, X: int, x: int, residual: int, sums: int, at: int, count: int | None) -> Any:
    value = _input(KIND, X, x, residual, at, count)
    if KIND == FUSED_ADD:
        store(X, sums, at, count, value)
    return value if KIND == LAYER else value * value


@inlined
def _write(KIND: int, X: int, W: int, row: Any, at: int, count: int | None) -> None:
    target, x, other, weight, mean, scale = row
    value = _input(KIND, X, x, other, at, count)
    value = (value - mean if KIND == LAYER else value) * scale
    weighted = value * load(W, X, weight, at, count)
    if KIND == LAYER:
        weighted += load(W, X, other, at, count)
    elif KIND == GEMMA:
        weighted += value
    store(X, target, at, count, weighted)


def _define(KIND: int, X: int, W: int) -> Callable[[int, int, int], None]:
    itemsize = ITEMSIZES[X]

    def norm_rows(first: int, end: int, arguments: int) -> None:
        # `other` is the residual, or the bias.
        out, sums, x, other, weight, width, stride, other_stride, eps = read(arguments, _ARGUMENTS)
        rest = width % LANES
        whole, size = width - rest, width * itemsize
        mean = scale = splat(0)
        is_in_rest = load(FLOAT32, X, on_stack(splat(1)), 0, rest)
        for row in range(first, end + 1):
            ahead, other_ahead = x + row * stride, other + row * other_stride
            sums_ahead, target = sums + row * size, out + (row - 1) * size
            behind = (target, ahead - stride, other_ahead - other_stride, weight, mean, scale)
            terms = splat(0)
            for at in range(0, whole, LANES):
                if row < end:
                    terms += _term(KIND, X, ahead, other_ahead, sums_ahead, at, None)
                if row > first:
                    _write(KIND, X, W, behind, at, None)
            if rest and row < end:
                terms += _term(KIND, X, ahead, other_ahead, sums_ahead, whole, rest)
            if rest and row > first and whole:  # Overlapping is faster than a part of a vector.
                _write(KIND, X, W, behind, width - LANES, None)
            elif rest and row > first:
                _write(KIND, X, W, behind, 0, rest)
            if KIND == LAYER and row < end:
                mean, terms = splat(total(terms) / width), splat(0)
                for at in range(0, whole, LANES):
                    value = load(X, X, ahead, at, None) - mean
                    terms += value * value
                if rest:
                    value = load(X, X, ahead, whole, rest) - mean * is_in_rest
                    terms += value * value
            scale = splat(1 / math.sqrt(total(terms) / width + eps))

    return norm_rows


@compile_entry
def launch(
    table: int,
    kind: int,
    out_id: int,
    sums_id: int,
    x_id: int,
    other_id: int,
    weight_id: int,
    eps: float,
) -> bool:
    """Each tensor is given as its `_cdata`. The other one is the residual, or the bias."""
    out, x, weight = rows_of(out_id), rows_of(x_id), rows_of(weight_id)
    kernel = variant(table, x.format, weight.format)
    if not (kernel and is_contiguous(out) and x.address and eps >= 0):
        return False
    if weight.rank != 1 or weight.width != x.width:
        return False
    sums, other, other_stride = out, weight, 0
    if kind == FUSED_ADD:
        sums, other = rows_of(sums_id), rows_of(other_id)
        if not (is_contiguous(sums) and other.address and have_one_shape(x_id, other_id)):
            return False
        other_stride = other.stride
        prepare_output(sums.address, x.height * out.stride)
    elif kind == LAYER:
        other = rows_of(other_id)
        if not (other.address and have_one_shape(weight_id, other_id)):
            return False
    prepare_output(out.address, x.height * out.stride)
    addresses = (out.address, sums.address, x.address, other.address, weight.address)
    arguments = (*addresses, x.width, x.stride, other_stride, eps)
    for_rows(kernel, x.height, x.width * (1 if kind < FUSED_ADD else 2), arguments)
    return True


def kernels(kind: int) -> Variants:
    return Variants(f"kind{kind}_", partial(_define, kind))
