"""A skinny GEMM on the CPU. It reads the weight as `nn.Linear` holds it, so nothing is repacked."""

from collections import namedtuple
from collections.abc import Callable
from functools import cache, partial

import torch
from numba import int64, types
from numba.extending import register_jitable
from torch import Tensor

from layerops.cpu.features import ANY_ROWS, has_matrix_kernels
from layerops.cpu.gemm import VECTOR_BYTES, dot_products, upcast_bytes, upcast_row
from layerops.cpu.jit import Variants, compile_entry, variant
from layerops.cpu.outputs import with_width
from layerops.cpu.pointers import free, heap_space, read, stack_space
from layerops.cpu.tensors import Rows, is_contiguous, rows_of
from layerops.cpu.threads import for_rows
from layerops.cpu.vectors import FLOAT32, FORMATS, ITEMSIZES, LANES, load, store

_ROW_BLOCK = 64
_SUMS_BYTES = _ROW_BLOCK * VECTOR_BYTES
_UPCAST, _MULTIPLY = range(2)
Part = namedtuple("Part", ["address", "stride", "bias", "outputs"])
_PARTS = types.UniTuple(types.NamedUniTuple(int64, len(Part._fields), Part), 3)
_ARGUMENTS = types.Tuple((int64, types.UniTuple(int64, 7), _PARTS))
# Past these, torch's blocked kernels win. Where it has none for a dtype, it never does.
_MOST_ROWS = {dtype: 16 if has_matrix_kernels(dtype) else ANY_ROWS for dtype in FORMATS}
_MOST_ROWS[torch.float32] = 32


def _define(X: int, _: int) -> Callable[[int, int, int], None]:
    itemsize = ITEMSIZES[X]

    def multiply_panels(first: int, end: int, arguments: int) -> None:
        step, rows, parts = read(arguments, _ARGUMENTS)
        out, out_stride, x, x_stride, wide, height, inputs = rows
        wide_stride, sums = upcast_bytes(inputs), stack_space(_SUMS_BYTES)
        if step == _UPCAST:
            for row in range(first, end):
                upcast_row(X, wide + row * wide_stride, x + row * x_stride, inputs)
            return
        for w in parts:
            stop = min(end * LANES, w.outputs)
            for at in range(max(first, 0) * LANES, stop, LANES):
                count, factors = min(LANES, stop - at), (wide, wide_stride, height)
                panel = (w.address + at * w.stride, w.stride, count)
                dot_products(X, (sums, VECTOR_BYTES), factors, panel, inputs, at + LANES >= stop)
                for row in range(height):
                    value = load(FLOAT32, X, sums, row * LANES, None)
                    if w.bias:
                        value += load(X, X, w.bias, at, count)
                    store(X, out + row * out_stride + at * itemsize, 0, count, value)
            first, end, out = first - _panels(w), end - _panels(w), out + w.outputs * itemsize

    return multiply_panels


@register_jitable
def _panels(part: Part) -> int:
    return (part.outputs + LANES - 1) // LANES


@register_jitable
def _part(x: Rows, weight_id: int, bias_id: int) -> Part:
    """With no outputs if there is no weight, and with -1 if it does not fit."""
    if not weight_id:
        return Part(0, 0, 0, 0)
    w = rows_of(weight_id)
    bias = rows_of(bias_id) if bias_id else w
    fits = w.rank == 2 and w.format == x.format and w.width == x.width
    if bias_id and (bias.rank != 1 or bias.format != x.format or bias.width != w.height):
        fits = False
    return Part(w.address, w.stride, bias.address if bias_id else 0, w.height if fits else -1)


@compile_entry
def _launch(
    table: int,
    most_rows: int,
    out_id: int,
    x_id: int,
    w_1: int,
    bias_1: int,
    w_2: int,
    bias_2: int,
    w_3: int,
    bias_3: int,
) -> bool:
    """The products with up to three weights, side by side in one output."""
    out, x = rows_of(out_id), rows_of(x_id)
    kernel = variant(table, x.format, x.format)
    if not (kernel and is_contiguous(out) and x.address and out.height == x.height <= most_rows):
        return False
    parts = (_part(x, w_1, bias_1), _part(x, w_2, bias_2), _part(x, w_3, bias_3))
    outputs = panels = 0
    for part in parts:
        if part.outputs < 0:
            return False
        outputs, panels = outputs + part.outputs, panels + _panels(part)
    if outputs != out.width:
        return False
    wide = heap_space(min(x.height, _ROW_BLOCK) * upcast_bytes(x.width))
    for row in range(0, x.height, _ROW_BLOCK):
        target, height = out.address + row * out.stride, min(_ROW_BLOCK, x.height - row)
        rows = (target, out.stride, x.address + row * x.stride, x.stride, wide, height, x.width)
        for_rows(kernel, height, x.width, (_UPCAST, rows, parts))
        work = LANES * x.width * (height + 1) // 4
        for_rows(kernel, panels, work, (_MULTIPLY, rows, parts))
    free(wide)
    return True


_KERNELS = Variants("linear", _define)
_TABLE = _KERNELS.table


def prefers_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    # A copy of a transposed weight would cost more than the product.
    return weight.stride(1) == 1 and x.shape[:-1].numel() <= _MOST_ROWS[x.dtype]


def try_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, most_rows: int = 0
) -> Tensor | None:
    out = x.new_empty_strided(*with_width(x.shape, weight.shape))
    most_rows = most_rows or _MOST_ROWS.get(x.dtype, 0)
    bias_id = 0 if bias is None else bias._cdata
    ids = out._cdata, x._cdata, weight._cdata, bias_id
    return out if _launch(_TABLE, most_rows, *ids, 0, 0, 0, 0) else None


def try_linear_pair(x: Tensor, first: Tensor, second: Tensor) -> Tensor | None:
    """Two products side by side, as a gated activation takes them, with no copy to join them."""
    out = x.new_empty_strided(*with_width(x.shape, first.shape, 2))
    ids = out._cdata, x._cdata, first._cdata, 0, second._cdata, 0
    return out if into_linear(x.dtype)(*ids, 0, 0) else None


@cache
def into_linear(dtype: torch.dtype) -> Callable[..., bool]:
    return partial(_launch, _TABLE, _MOST_ROWS.get(dtype, 0))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.numel() == 0 or weight.numel() == 0:
        return torch.nn.functional.linear(x, weight, bias)
    return _KERNELS.run(try_linear, x, x, x, weight, bias, ANY_ROWS)
