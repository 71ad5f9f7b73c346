"""RMSNorm in Numba. While one row is scaled and written, the next is read and summed."""

import math
from collections.abc import Callable

import torch
from numba import float64, int64, types
from torch import Tensor, empty_like

from layerops.cpu.compiling import Variants, compile_entry, variant
from layerops.cpu.pointers import read
from layerops.cpu.tensors import rows_of
from layerops.cpu.threads import for_rows, prepare_output
from layerops.cpu.vectors import FLOAT32, LANES, load, splat, store, total

_ARGUMENTS = types.Tuple((*[int64] * 5, float64))


def _define(X: int, W: int) -> Callable[[int, int, int], None]:
    itemsize = 4 if X == FLOAT32 else 2

    def rms_norm_rows(first: int, end: int, arguments: int) -> None:
        out, x, weight, width, stride, eps = read(arguments, _ARGUMENTS)
        rest = width % LANES
        whole = width - rest
        scale = splat(0)
        for row in range(first, end + 1):
            ahead = x + row * stride * itemsize
            behind = ahead - stride * itemsize
            target = out + (row - 1) * width * itemsize
            squares = splat(0)
            for at in range(0, whole, LANES):
                if row < end:
                    value = load(X, X, ahead, at, None)
                    squares += value * value
                if row > first:
                    value = load(X, X, behind, at, None) * scale
                    store(X, target, at, None, value * load(W, X, weight, at, None))
            if rest and row < end:
                value = load(X, X, ahead, whole, rest)
                squares += value * value
            if rest and row > first:
                value = load(X, X, behind, whole, rest) * scale
                store(X, target, whole, rest, value * load(W, X, weight, whole, rest))
            scale = splat(1 / math.sqrt(total(squares) / width + eps))

    return rms_norm_rows


def _launch(table: int, out_id: int, x_id: int, weight_id: int, eps: float) -> bool:
    out, x, weight = rows_of(out_id), rows_of(x_id), rows_of(weight_id)
    kernel = variant(table, x.format, weight.format)
    if not (kernel and out.address and x.address and weight.address and eps >= 0):
        return False
    if weight.rank != 1 or weight.width != x.width or out.stride != x.width:
        return False
    prepare_output(out.address, x.height * x.width * x.itemsize)
    arguments = (out.address, x.address, weight.address, x.width, x.stride, eps)
    for_rows(kernel, x.height, x.width, arguments)
    return True


_KERNELS = Variants("plain", _define)
_TABLE = _KERNELS.table
_launch_compiled = compile_entry(_launch, int64, int64, int64, int64, float64)


def try_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """The result for valid arguments with packed rows, once compiled; else None."""
    out = empty_like(x)
    return out if _launch_compiled(_TABLE, out._cdata, x._cdata, weight._cdata, eps) else None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape)
    _KERNELS.compile(x.dtype, weight.dtype)
    out = try_rms_norm(x, weight, eps)
    if out is None:
        x, weight = (t.clone(memory_format=torch.contiguous_format) for t in (x, weight))
        out = try_rms_norm(x, weight, eps)
    assert out is not None
    return out
