"""Rotary embedding on the CPU. A token's cosines and sines are loaded once for all its heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import int32, int64, types
from numba.extending import register_jitable
from torch import Tensor, empty_like

from layerops.cpu.jit import Variants, compile_entry, inlined, variant
from layerops.cpu.pointers import copy_bytes, read
from layerops.cpu.tensors import INT32, Geometry, geometry_of, rows_of, size_of, stride_of
from layerops.cpu.threads import for_rows, prepare_output
from layerops.cpu.vectors import FLOAT32, ITEMSIZES, LANES, load, rezip, store, unzip

# For query and for key: heads, then the address, token stride and head stride of input and output.
_HEADS = types.UniTuple(int64, 7)
_ARGUMENTS = types.Tuple((types.UniTuple(_HEADS, 2), types.UniTuple(int64, 3), *[int64] * 5))


@register_jitable
def _position(positions: tuple[int, int, int], token: int) -> int:
    address, stride, itemsize = positions
    at = address + token * stride
    return read(at, int64) if itemsize == 8 else read(at, int32)


@inlined
def _rotate_halves(X: int, C: int, token: Any, at: int, count: int | None) -> None:
    heads, source, step, target, target_step, angles, pairs = token
    cos, sin = load(C, X, angles, at, count), load(C, X, angles, pairs + at, count)
    for head in range(heads):
        x, out = source + head * step, target + head * target_step
        u, v = load(X, X, x, at, count), load(X, X, x, pairs + at, count)
        store(X, out, at, count, u * cos - v * sin)
        store(X, out, pairs + at, count, v * cos + u * sin)


@inlined
def _rotate_neighbours(X: int, C: int, token: Any, at: int, counts: Any) -> None:
    heads, source, step, target, target_step, angles, pairs = token
    count, in_first, in_second = counts
    cos, sin = load(C, FLOAT32, angles, at, count), load(C, FLOAT32, angles, pairs + at, count)
    for head in range(heads):
        x, out = source + head * step, target + head * target_step
        u, v = unzip(X, load(X, X, x, 2 * at, in_first), load(X, X, x, 2 * at + LANES, in_second))
        first, second = rezip(X, u * cos - v * sin, v * cos + u * sin)
        store(X, out, 2 * at, in_first, first)
        store(X, out, 2 * at + LANES, in_second, second)


def _define(X: int, C: int) -> Callable[[int, int, int], None]:
    itemsize = ITEMSIZES[X]

    def rotate_tokens(first: int, end: int, arguments: int) -> None:
        tensors, positions, cache, cache_stride, pairs, size, is_neox = read(arguments, _ARGUMENTS)
        rotated = 2 * pairs * itemsize
        for index in range(first, end):
            angles = cache + _position(positions, index) * cache_stride
            for heads, x, stride, step, out, out_stride, out_step in tensors:
                source, target = x + index * stride, out + index * out_stride
                token = (heads, source, step, target, out_step, angles, pairs)
                if pairs < LANES and is_neox:
                    _rotate_halves(X, C, token, 0, pairs)
                elif pairs < LANES:
                    counts = (pairs, min(2 * pairs, LANES), max(2 * pairs - LANES, 0))
                    _rotate_neighbours(X, C, token, 0, counts)
                for at in range(0, pairs if pairs >= LANES else 0, LANES):  # The last may overlap.
                    if is_neox:
                        _rotate_halves(X, C, token, min(at, pairs - LANES), None)
                    else:
                        _rotate_neighbours(X, C, token, min(at, pairs - LANES), (None, None, None))
                for head in range(heads if size > 2 * pairs else 0):
                    rest = size * itemsize - rotated
                    copy_bytes(
                        target + head * out_step + rotated, source + head * step + rotated, rest
                    )

    return rotate_tokens


@register_jitable
def _fits(tensor: Geometry, like: Geometry) -> bool:
    if tensor.rank != 3 or tensor.format != like.format or stride_of(tensor, 2) != tensor.itemsize:
        return False
    return size_of(tensor, 0) == size_of(like, 0) and size_of(tensor, 2) == size_of(like, 2)


@register_jitable
def _heads(x: Geometry, out: Geometry) -> tuple[int, ...]:
    prepare_output(out.address, size_of(x, 0) * size_of(x, 1) * size_of(x, 2) * x.itemsize)
    source = (x.address, stride_of(x, 0), stride_of(x, 1))
    return (size_of(x, 1), *source, out.address, stride_of(out, 0), stride_of(out, 1))


@compile_entry
def _launch(
    table: int,
    query_out: int,
    key_out: int,
    positions_id: int,
    query_id: int,
    key_id: int,
    cache_id: int,
    is_neox: bool,
) -> bool:
    query, key, cache = geometry_of(query_id), geometry_of(key_id), rows_of(cache_id)
    outputs, indices = (geometry_of(query_out), geometry_of(key_out)), geometry_of(positions_id)
    if query.format >= INT32 or indices.format < INT32 or indices.rank != 1 or cache.rank != 2:
        return False
    for tensor in (query, key, *outputs):
        if not _fits(tensor, query):
            return False
    tokens, size = size_of(query, 0), size_of(query, 2)
    kernel = variant(table, query.format, cache.format)
    if not kernel or size_of(indices, 0) != tokens or cache.width % 2 or cache.width > size:
        return False
    positions = (indices.address, stride_of(indices, 0), indices.itemsize)
    for token in range(tokens):
        if not 0 <= _position(positions, token) < cache.height:
            raise IndexError("a position is outside cos_sin_cache")
    tensors = (_heads(query, outputs[0]), _heads(key, outputs[1]))
    pairs = cache.width // 2
    arguments = (tensors, positions, cache.address, cache.stride, pairs, size, int(is_neox))
    for_rows(kernel, tokens, max(1, (size_of(query, 1) + size_of(key, 1)) * size), arguments)
    return True


_KERNELS = Variants("", _define)


def try_rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor] | None:
    """None unless the arguments are valid and ready."""
    query_out, key_out = empty_like(query), empty_like(key)
    if _launch(
        _KERNELS.table,
        query_out._cdata,
        key_out._cdata,
        positions._cdata,
        query._cdata,
        key._cdata,
        cos_sin_cache._cdata,
        is_neox,
    ):
        return query_out, key_out
    return None


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor]:
    if len(positions) == 0:
        return empty_like(query), empty_like(key)
    if len(cos_sin_cache) == 0:
        raise IndexError("a position is outside cos_sin_cache")
    arguments = (positions, query, key, cos_sin_cache, bool(is_neox))
    return _KERNELS.run(try_rotary_embedding, query, cos_sin_cache, *arguments)


into_rotary_embedding = partial(_launch, _KERNELS.table)
