"""Reads a tensor's geometry from compiled code.

Each attribute read in Python costs about as much as normalising a short row.
"""

from collections import namedtuple

import torch
from numba import int32, int64
from numba.extending import register_jitable

from layerops.cpu import libtorch
from layerops.cpu.pointers import on_stack, read
from layerops.cpu.vectors import FORMATS
from layerops.memory import PLAIN_KEYS

# `sizes` and `strides` are the addresses of arrays. `format` is an index into `_BY_FORMAT`.
Geometry = namedtuple("Geometry", ["address", "format", "itemsize", "rank", "sizes", "strides"])
Rows = namedtuple("Rows", ["address", "format", "itemsize", "rank", "height", "width", "stride"])
_BY_FORMAT = (*FORMATS, torch.int32, torch.int64)
INT32 = _BY_FORMAT.index(torch.int32)

_KEYS_AT = libtorch.probe()
_CPU = libtorch.library.aoti_torch_device_type_cpu()
_DTYPES = tuple(map(libtorch.dtype_code, _BY_FORMAT))
_ITEMSIZES = tuple(dtype.itemsize for dtype in _BY_FORMAT)
_device, _dtype, _rank, _sizes, _strides, _data, _offset, _room = (
    libtorch.function(f"aoti_torch_get_{name}", 2)
    for name in (
        *("device_type", "dtype", "dim", "sizes", "strides", "data_ptr"),
        *("storage_offset", "storage_size"),
    )
)


@register_jitable
def geometry_of(implementation: int) -> Geometry:
    """Of the tensor whose `_cdata` this is. All zeros unless our kernels can read it.

    That takes what `memory.is_readable` tests, and a dtype and a rank that they have.
    """
    refused = Geometry(0, 0, 0, 0, 0, 0)
    if read(implementation + _KEYS_AT, int64) & ~PLAIN_KEYS:
        return refused
    handle = on_stack(implementation)  # An at::Tensor is one pointer to its implementation.
    answer = on_stack(0)
    if _device(handle, answer) or read(answer, int32) != _CPU or _dtype(handle, answer):
        return refused
    format = 0
    while format < len(_DTYPES) and _DTYPES[format] != read(answer, int32):
        format += 1
    rank, sizes, strides = on_stack(0), on_stack(0), on_stack(0)
    if format == len(_DTYPES) or _rank(handle, rank) or read(rank, int64) == 0:
        return refused
    if _sizes(handle, sizes) or _strides(handle, strides) or _data(handle, answer):
        return refused
    rank, sizes, strides = read(rank, int64), read(sizes, int64), read(strides, int64)
    tensor = Geometry(read(answer, int64), format, _ITEMSIZES[format], rank, sizes, strides)
    return tensor if _fits_its_storage(handle, tensor) else refused


@register_jitable
def _fits_its_storage(handle: int, tensor: Geometry) -> bool:
    offset, room = on_stack(0), on_stack(0)
    if _offset(handle, offset) or _room(handle, room):
        return False
    end = (read(offset, int64) + 1) * tensor.itemsize
    for dim in range(tensor.rank):
        if size_of(tensor, dim) == 0:
            return True
        end += (size_of(tensor, dim) - 1) * stride_of(tensor, dim)
    return end <= read(room, int64)


@register_jitable
def size_of(tensor: Geometry, dim: int) -> int:
    return read(tensor.sizes + 8 * dim, int64)


@register_jitable
def stride_of(tensor: Geometry, dim: int) -> int:
    """In bytes."""
    return read(tensor.strides + 8 * dim, int64) * tensor.itemsize


@register_jitable
def rows_of(implementation: int) -> Rows:
    """As evenly spaced, contiguous rows of floats. All zeros if it is not that, or is empty."""
    refused, tensor = Rows(0, 0, 0, 0, 0, 0, 0), geometry_of(implementation)
    last = tensor.rank - 1
    if not tensor.address or tensor.format >= INT32 or stride_of(tensor, last) != tensor.itemsize:
        return refused
    height, width = 1, size_of(tensor, last)
    stride = width * tensor.itemsize
    for dim in range(last - 1, -1, -1):
        size, step = size_of(tensor, dim), stride_of(tensor, dim)
        if size != 1 and height == 1:
            stride = step
        elif size != 1 and step != stride * height:
            return refused
        height *= size
    if height * width == 0:
        return refused
    return Rows(tensor.address, tensor.format, tensor.itemsize, tensor.rank, height, width, stride)


@register_jitable
def is_contiguous(rows: Rows) -> bool:
    return rows.address != 0 and rows.stride == rows.width * rows.itemsize


@register_jitable
def have_one_shape(first_id: int, second_id: int) -> bool:
    first, second = geometry_of(first_id), geometry_of(second_id)
    if first.rank != second.rank or first.format != second.format:
        return False
    for dim in range(first.rank):  # noqa: SIM110  # Numba has no generator expressions.
        if size_of(first, dim) != size_of(second, dim):
            return False
    return True
