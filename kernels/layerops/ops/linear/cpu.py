"""A skinny GEMM on the CPU. It reads the weight as `nn.Linear` holds it, so nothing is repacked."""

from collections.abc import Callable
from functools import cache, partial

import torch
from numba import int64, types
from torch import Tensor

from layerops.cpu.compiling import Variants, compile_entry, variant
from layerops.cpu.outputs import with_width
from layerops.cpu.pointers import free, heap_space, read, stack_space
from layerops.cpu.products import VECTOR_BYTES, products, widen_row, widened_bytes
from layerops.cpu.tensors import is_packed, rows_of
from layerops.cpu.threads import for_rows
from layerops.cpu.units import ANY_ROWS, has_matrix_kernels
from layerops.cpu.vectors import FLOAT32, FORMATS, LANES, load, store

_ROW_BLOCK = 64
_SUMS_BYTES = _ROW_BLOCK * VECTOR_BYTES
_WIDEN, _MULTIPLY = range(2)
_ARGUMENTS = types.Tuple((int64, types.UniTuple(int64, 6), types.UniTuple(int64, 5)))
# Past these, torch's blocked kernels win. Where it has none for a dtype, it never does.
_MOST_ROWS = {dtype: 16 if has_matrix_kernels(dtype) else ANY_ROWS for dtype in FORMATS}
_MOST_ROWS[torch.float32] = 32


def _define(X: int, _: int) -> Callable[[int, int, int], None]:
    itemsize = 4 if X == FLOAT32 else 2

    def multiply_panels(first: int, end: int, arguments: int) -> None:
        step, rows, weight = read(arguments, _ARGUMENTS)
        out, out_stride, x, x_stride, wide, height = rows
        w, w_stride, bias, inputs, outputs = weight
        wide_stride, sums = widened_bytes(inputs), stack_space(_SUMS_BYTES)
        if step == _WIDEN:
            for row in range(first, end):
                widen_row(X, wide + row * wide_stride, x + row * x_stride, inputs)
            return
        for at in range(first * LANES, end * LANES, LANES):
            count = min(LANES, outputs - at)
            panel = (w + at * w_stride, w_stride, count)
            products(X, (sums, VECTOR_BYTES), (wide, wide_stride, height), panel, inputs)
            for row in range(height):
                value = load(FLOAT32, X, sums, row * LANES, None)
                if bias:
                    value += load(X, X, bias, at, count)
                store(X, out + row * out_stride + at * itemsize, 0, count, value)

    return multiply_panels


def _launch(
    table: int,
    most_rows: int,
    part: int,
    parts: int,
    out_id: int,
    x_id: int,
    weight_id: int,
    bias_id: int,
) -> bool:
    """The output's columns are in `parts`, of which this writes one."""
    out, x, w = rows_of(out_id), rows_of(x_id), rows_of(weight_id)
    kernel = variant(table, x.format, x.format)
    if not (kernel and is_packed(out) and x.address and x.height <= most_rows):
        return False
    if w.rank != 2 or w.format != x.format or w.width != x.width:
        return False
    if out.height != x.height or parts * w.height != out.width:
        return False
    bias = rows_of(bias_id) if bias_id else w
    if bias_id and (bias.rank != 1 or bias.format != x.format or bias.width != w.height):
        return False
    wide = heap_space(min(x.height, _ROW_BLOCK) * widened_bytes(x.width))
    for row in range(0, x.height, _ROW_BLOCK):
        height = min(_ROW_BLOCK, x.height - row)
        target = out.address + row * out.stride + part * w.height * out.itemsize
        rows = (target, out.stride, x.address + row * x.stride, x.stride, wide, height)
        weight = (w.address, w.stride, bias.address if bias_id else 0, w.width, w.height)
        for_rows(table, kernel, height, x.width, (_WIDEN, rows, weight))
        panels, work = (w.height + LANES - 1) // LANES, LANES * x.width * (height + 1) // 4
        for_rows(table, kernel, panels, work, (_MULTIPLY, rows, weight))
    free(wide)
    return True


_KERNELS = Variants("linear", _define)
_TABLE, _launch_compiled = _KERNELS.table, compile_entry(_launch, *[int64] * 8)


def prefers_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    # A copy of a transposed weight would cost more than the product.
    return weight.stride(1) == 1 and x.shape[:-1].numel() <= _MOST_ROWS[x.dtype]


def try_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, most_rows: int = 0
) -> Tensor | None:
    out = x.new_empty_strided(*with_width(x.shape, weight.shape))
    most_rows = most_rows or _MOST_ROWS.get(x.dtype, 0)
    bias_id = 0 if bias is None else bias._cdata
    if _launch_compiled(_TABLE, most_rows, 0, 1, out._cdata, x._cdata, weight._cdata, bias_id):
        return out
    return None


def try_linear_pair(x: Tensor, first: Tensor, second: Tensor) -> Tensor | None:
    """Two products side by side, as a gated activation takes them, with no copy to join them."""
    out = x.new_empty_strided(*with_width(x.shape, first.shape, 2))
    for part, weight in enumerate((first, second)):
        if not into_linear(x.dtype)(part, 2, out._cdata, x._cdata, weight._cdata, 0):
            return None
    return out


@cache
def into_linear(dtype: torch.dtype) -> Callable[..., bool]:
    return partial(_launch_compiled, _TABLE, _MOST_ROWS.get(dtype, 0))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.numel() == 0 or weight.numel() == 0:
        return torch.nn.functional.linear(x, weight, bias)
    return _KERNELS.run(try_linear, x, x, x, weight, bias, ANY_ROWS)
