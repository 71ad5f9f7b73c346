"""RMSNorm in Numba. While one row is scaled and written, the next is read and summed."""

import math
from functools import cache

import torch
from numba import float64, int64, types
from torch import Tensor

from layerops.cpu.compiling import compile_entry, compile_kernel
from layerops.cpu.pointers import read
from layerops.cpu.tensors import rows_of
from layerops.cpu.threads import for_rows, prepare_output
from layerops.cpu.vectors import FORMATS, LANES, load, splat, store, total

_ARGUMENTS = types.Tuple((*[int64] * 5, float64))


@cache
def _kernel(x_dtype: torch.dtype, weight_dtype: torch.dtype) -> tuple[int, int] | None:
    if x_dtype not in FORMATS or weight_dtype not in FORMATS:
        return None
    X, W, itemsize = FORMATS[x_dtype], FORMATS[weight_dtype], x_dtype.itemsize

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

    return compile_kernel(rms_norm_rows, f"{X}{W}"), itemsize


def _launch(kernel: tuple[int, int], out_id: int, x_id: int, weight_id: int, eps: float) -> bool:
    out, x, weight = rows_of(out_id), rows_of(x_id), rows_of(weight_id)
    if not (out.address and x.address and weight.address and eps >= 0):
        return False
    if weight.rank != 1 or weight.width != x.width or out.stride != x.width:
        return False
    address, itemsize = kernel
    prepare_output(out.address, x.height * x.width * itemsize)
    arguments = (out.address, x.address, weight.address, x.width, x.stride, eps)
    for_rows(address, x.height, x.width, arguments)
    return True


_launch_compiled = compile_entry(_launch, types.UniTuple(int64, 2), int64, int64, int64, float64)


def try_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """The result for valid arguments with packed rows, and None for any others."""
    kernel = _kernel(x.dtype, weight.dtype)
    out = torch.empty_like(x)
    if kernel and _launch_compiled(kernel, out._cdata, x._cdata, weight._cdata, eps):
        return out
    return None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape)
    out = try_rms_norm(x, weight, eps)
    if out is None:
        x, weight = (t.clone(memory_format=torch.contiguous_format) for t in (x, weight))
        out = try_rms_norm(x, weight, eps)
    assert out is not None
    return out
