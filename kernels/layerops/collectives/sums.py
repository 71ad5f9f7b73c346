"""Copies and sums between raw addresses, in compiled code."""

from collections.abc import Callable
from functools import cache

import torch
from numba import int64

from layerops.cpu.compiling import _converts_float16, compile_entry, inlined
from layerops.cpu.pointers import copy_bytes
from layerops.cpu.threads import prepare_output
from layerops.cpu.vectors import FORMATS, LANES, load, store

DTYPES = {dtype for dtype in FORMATS if dtype != torch.float16 or _converts_float16()}


@inlined
def _add_vector(X: int, arguments: tuple[int, ...], at: int, count: int | None) -> None:
    target, source, ranks, stride = arguments
    # In float32 and in rank order, so that every rank gets the same bits.
    total = load(X, X, source, at, count)
    for rank in range(1, ranks):
        total += load(X, X, source + rank * stride, at, count)
    store(X, target, at, count, total)


@cache
def adder(dtype: torch.dtype) -> Callable[..., bool]:
    """Sums `length` bytes at `source`, and at each `stride` after it, once for each rank."""
    if dtype not in DTYPES:
        raise TypeError(f"the shared-memory kernels do not take {dtype}")
    X, itemsize = FORMATS[dtype], dtype.itemsize

    def add(target: int, source: int, ranks: int, stride: int, length: int) -> bool:
        arguments, count = (target, source, ranks, stride), length // itemsize
        whole = count - count % LANES
        for at in range(0, whole, LANES):
            _add_vector(X, arguments, at, None)
        if whole < count:
            _add_vector(X, arguments, whole, count - whole)
        return True

    add.__name__ = f"add_{X}"  # A file of its own in Numba's cache, which ranks fill at once.
    return compile_entry(add, *[int64] * 5)


def _copy(target: int, source: int, length: int) -> bool:
    copy_bytes(target, source, length)
    return True


def _prepare(address: int, length: int) -> bool:
    prepare_output(address, length)
    return True


copy = compile_entry(_copy, *[int64] * 3)
prepare = compile_entry(_prepare, *[int64] * 2)
