"""Copies and sums between raw addresses, in compiled code."""

from collections.abc import Callable
from functools import cache

import torch

from layerops.cpu.features import CONVERTS_FLOAT16
from layerops.cpu.jit import compile_entry, inlined
from layerops.cpu.pointers import copy_bytes
from layerops.cpu.threads import prepare_output
from layerops.cpu.vectors import FORMATS, LANES, load, store

DTYPES = {dtype for dtype in FORMATS if dtype != torch.float16 or CONVERTS_FLOAT16}


@inlined
def _add_vector(
    X: int, RANKS: int, SHARES: bool, places: tuple[int, ...], at: int, count: int | None
) -> None:
    target, own, buffers, stride, rank = places
    # In float32 and in rank order, so that every rank gets the same bits.
    total = load(X, X, own if rank == 0 else buffers, at, count)
    for other in range(1, RANKS):
        total += load(X, X, own if rank == other else buffers + other * stride, at, count)
    store(X, target, at, count, total)
    for other in range(RANKS if SHARES else 0):
        if other != rank:
            store(X, buffers + other * stride, at, count, total)


@cache
def adder(dtype: torch.dtype, ranks: int, shares: bool) -> Callable[..., bool]:
    """Sums `length` bytes of this rank's `own` input and of the others' buffers, `stride` apart.

    With `shares`, the sum also goes to those buffers, whose lines this core has just fetched.
    """
    if dtype not in DTYPES:
        raise TypeError(f"the shared-memory kernels do not take {dtype}")
    X, itemsize = FORMATS[dtype], dtype.itemsize

    def add(target: int, own: int, buffers: int, stride: int, rank: int, length: int) -> bool:
        places, count = (target, own, buffers, stride, rank), length // itemsize
        whole = count - count % LANES
        for at in range(0, whole, LANES):
            _add_vector(X, ranks, shares, places, at, None)
        if whole < count:
            _add_vector(X, ranks, shares, places, whole, count - whole)
        return True

    # A file of its own in Numba's cache, which several processes fill at once.
    add.__name__ = f"add_{X}_{ranks}_{shares}"
    return compile_entry(add)


@compile_entry
def copy(target: int, source: int, length: int) -> bool:
    copy_bytes(target, source, length)
    return True


@compile_entry
def prepare(address: int, length: int) -> bool:
    prepare_output(address, length)
    return True
