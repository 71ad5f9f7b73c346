"""Every activation on the CPU, plain or gated, by one kernel."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from numba import int64, types
from torch import Tensor, empty_like

from layerops.cpu.functions import exp2, normal_tail
from layerops.cpu.jit import Variants, compile_entry, inlined, variant
from layerops.cpu.outputs import halved
from layerops.cpu.pointers import read
from layerops.cpu.tensors import is_contiguous, rows_of
from layerops.cpu.threads import for_rows, prepare_output
from layerops.cpu.vectors import ITEMSIZES, LANES, at_least, at_most, load, store

_SILU, _QUICK_GELU, _TANH_GELU, _EXACT_GELU = range(4)
_LOG2_E = math.log2(math.e)
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi) * _LOG2_E
_PIECE = 1024  # Rows are cut into pieces, so that threads can share a long one.
_WORK = 4  # For an element, beside a norm's.
_ARGUMENTS = types.UniTuple(int64, 5)


@inlined
def _activated(FORMULA: int, X: int, x: Any) -> Any:
    if FORMULA == _EXACT_GELU:
        distance = at_most(at_least(x, 0.0 - x), 20.0)
        return at_least(x, 0.0) - distance * normal_tail(X, distance)
    # The others are x * sigmoid(y), since (1 + tanh(y / 2)) / 2 = sigmoid(y).
    if FORMULA == _TANH_GELU:
        power = x * (x * x * (-0.044715 * _TANH_SLOPE) - _TANH_SLOPE)
    else:
        power = x * (-_LOG2_E if FORMULA == _SILU else -1.702 * _LOG2_E)
    return x / (1.0 + exp2(X, power))


@inlined
def _write(FORMULA: int, GATED: bool, X: int, row: Any, at: int, count: int | None) -> None:
    target, gate, up = row
    value = _activated(FORMULA, X, load(X, X, gate, at, count))
    store(X, target, at, count, value * load(X, X, up, at, count) if GATED else value)


def _define(FORMULA: int, GATED: bool, X: int, _: int) -> Callable[[int, int, int], None]:
    itemsize = ITEMSIZES[X]

    def activate_pieces(first: int, end: int, arguments: int) -> None:
        out, x, width, stride, pieces = read(arguments, _ARGUMENTS)
        length, size = width // pieces // LANES * LANES, width * itemsize
        for piece in range(first, end):
            index, place = divmod(piece, pieces)
            row = (out + index * size, x + index * stride, x + index * stride + size)
            stop = width if place == pieces - 1 else (place + 1) * length
            if width < LANES:
                _write(FORMULA, GATED, X, row, 0, width)
                continue
            for at in range(place * length, stop, LANES):  # The last vector may overlap.
                _write(FORMULA, GATED, X, row, min(at, stop - LANES), None)

    return activate_pieces


@compile_entry
def _launch(table: int, halves: int, out_id: int, x_id: int) -> bool:
    out, x = rows_of(out_id), rows_of(x_id)
    kernel = variant(table, x.format, x.format)
    if not (kernel and is_contiguous(out) and x.width == halves * out.width):
        return False
    height, width = out.height, out.width
    prepare_output(out.address, height * out.stride)
    if halves == 1 and is_contiguous(x):
        height, width = 1, height * width
    # The last piece takes what rounding leaves of the others, so there must not be too many.
    pieces = min(max(1, width // _PIECE), 128)
    arguments = (out.address, x.address, width, x.stride, pieces)
    for_rows(kernel, height * pieces, _WORK * (width // pieces), arguments)
    return True


def _functions(formula: int, is_gated: bool) -> tuple[Callable[..., Any], ...]:
    """The op; its attempt, which gives None unless the argument is valid and ready; its launch."""
    kernels = Variants(f"formula{formula}_{is_gated:d}_", partial(_define, formula, is_gated))
    table = kernels.table

    def try_plain(x: Tensor) -> Tensor | None:
        out = empty_like(x)
        return out if _launch(table, 1, out._cdata, x._cdata) else None

    def try_gated(x: Tensor) -> Tensor | None:
        out = x.new_empty_strided(*halved(x.shape))
        return out if _launch(table, 2, out._cdata, x._cdata) else None

    def run(x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x.new_empty(halved(x.shape)[0] if is_gated else x.shape)
        return kernels.run(attempt, x, x, x)

    attempt = try_gated if is_gated else try_plain
    return run, attempt, partial(_launch, table, 1 + is_gated)


silu_and_mul, try_silu_and_mul, into_silu_and_mul = _functions(_SILU, True)
gelu_and_mul, try_gelu_and_mul, into_gelu_and_mul = _functions(_EXACT_GELU, True)
gelu_tanh_and_mul, try_gelu_tanh_and_mul, into_gelu_tanh_and_mul = _functions(_TANH_GELU, True)
gelu_new, try_gelu_new, _ = gelu_fast, try_gelu_fast, _ = _functions(_TANH_GELU, False)
quick_gelu, try_quick_gelu, _ = _functions(_QUICK_GELU, False)
