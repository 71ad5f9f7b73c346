"""Reads a tensor's geometry from compiled code.

Each attribute read in Python costs about as much as normalising a short row.
"""

from collections import namedtuple

from numba import int32, int64
from numba.extending import register_jitable

from layerops.cpu import libtorch
from layerops.cpu.pointers import on_stack, read
from layerops.cpu.vectors import BFLOAT16, FLOAT16, FLOAT32

Rows = namedtuple("Rows", ["address", "format", "itemsize", "rank", "height", "width", "stride"])

_CPU = libtorch.library.aoti_torch_device_type_cpu()
_STRIDED = libtorch.library.aoti_torch_layout_strided()
_FLOAT32, _FLOAT16, _BFLOAT16 = (
    libtorch.library[f"aoti_torch_dtype_{name}"]() for name in ("float32", "float16", "bfloat16")
)
_device, _layout, _dtype, _rank, _sizes, _strides, _data = (
    libtorch.function(f"aoti_torch_get_{name}", 2)
    for name in ("device_type", "layout", "dtype", "dim", "sizes", "strides", "data_ptr")
)


@register_jitable
def rows_of(implementation: int) -> Rows:
    """The tensor whose `_cdata` this is, as evenly spaced, packed rows of floats in CPU memory.

    The address is zero for any other tensor, and for an empty one.
    """
    refused = Rows(0, 0, 0, 0, 0, 0, 0)
    handle = on_stack(implementation)  # An at::Tensor is one pointer to its implementation.
    answer = on_stack(0)
    if _device(handle, answer) or read(answer, int32) != _CPU:
        return refused
    if _layout(handle, answer) or read(answer, int32) != _STRIDED:
        return refused
    dtype = -1 if _dtype(handle, answer) else read(answer, int32)
    if dtype != _FLOAT32 and dtype != _FLOAT16 and dtype != _BFLOAT16:
        return refused
    format = FLOAT32 if dtype == _FLOAT32 else FLOAT16 if dtype == _FLOAT16 else BFLOAT16
    rank, sizes, strides = on_stack(0), on_stack(0), on_stack(0)
    if _rank(handle, rank) or _sizes(handle, sizes) or _strides(handle, strides):
        return refused
    rank, sizes, strides = read(rank, int64), read(sizes, int64), read(strides, int64)
    if rank == 0 or read(strides + 8 * (rank - 1), int64) != 1 or _data(handle, answer):
        return refused

    height = 1
    stride = width = read(sizes + 8 * (rank - 1), int64)
    for dim in range(rank - 2, -1, -1):
        size, step = read(sizes + 8 * dim, int64), read(strides + 8 * dim, int64)
        if size != 1 and height == 1:
            stride = step
        elif size != 1 and step != stride * height:
            return refused
        height *= size
    if height * width == 0:
        return refused
    itemsize = 4 if format == FLOAT32 else 2
    return Rows(read(answer, int64), format, itemsize, rank, height, width, stride)
