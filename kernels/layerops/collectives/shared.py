"""A buffer for each rank, which all can read, and a barrier: what a CPU collective is made of."""

import os
import time
import weakref
from typing import Any

import torch
from numba import int64, types
from numba.core import cgutils
from numba.extending import register_jitable
from torch import Tensor
from torch.distributed import DistError, ProcessGroup

from layerops.collectives.backend import resolve, timeout_of
from layerops.collectives.segment import Segment, share
from layerops.cpu.jit import compile_entry
from layerops.cpu.pointers import lowered, pointer, read

CAPACITY = 8 * 2**20  # Of each buffer, in bytes. A page takes memory only once it is written.
OUT_OF_STEP = "the ranks are out of step: they have not made the same calls"
_LONGEST_SLEEP = 0.002
# Each rank writes only its own line: how many barriers it has reached, then its last two headers.
_LINE = 128  # Two cache lines, since processors fetch them in pairs.
_SPINS, _YIELDS = 1000, 1000
_yield = types.ExternalFunction("sched_yield", types.int32())


# The barrier is in compiled code, since Python has no atomic loads or stores.
@lowered(int64, int64)
def _acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(pointer(builder, address, cgutils.intp_t), "acquire", 8)


@lowered(types.void, int64, int64)
def _release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, pointer(builder, address, cgutils.intp_t), "release", 8)


@register_jitable
def _header_offset(rank: int, count: int) -> int:
    """A rank can be one barrier ahead of another, so its headers alternate between two slots."""
    return rank * _LINE + 8 + 8 * (count & 1)


@compile_entry
def _arrive(lines: int, rank: int, size: int, count: int, header: int) -> bool:
    """Arrive at barrier `count`. True if all do so within a moment, and with the same header."""
    _release(lines + _header_offset(rank, count), header)
    _release(lines + rank * _LINE, count)
    tries = 0
    for other in range(size):
        while _acquire(lines + other * _LINE) < count:
            tries += 1
            if tries > _SPINS + _YIELDS:
                return False
            if tries > _SPINS:  # It may be waiting for this very core.
                _yield()
        if read(lines + _header_offset(other, count), int64) != header:
            return False
    return True


@compile_entry
def _has_arrived(lines: int, rank: int, count: int) -> bool:
    return _acquire(lines + rank * _LINE) >= count


class RankLost(DistError):
    """Another rank has died, has given up, or is not making the same calls."""


class SharedMemory:
    """A collective returns only once nobody reads its rank's buffer, so the next may write it."""

    def __init__(self, segment: Segment, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self._segment, self._timeout = rank, size, segment, timeout
        with torch.inference_mode(False):  # It outlives the mode that the first call is made in.
            whole = torch.frombuffer(segment.memory, dtype=torch.uint8)
            self._buffers = whole[: size * CAPACITY].view(size, CAPACITY)
        self.address = whole.data_ptr()  # Of the first rank's buffer. The others follow it.
        self._lines = self.address + size * CAPACITY
        self._words = memoryview(segment.memory)[size * CAPACITY :].cast("q")
        self._count = 0
        self._failure = ""

    def buffers(self, like: Tensor) -> Tensor:
        """Every rank's buffer, as one tensor of shape [ranks, *like.shape]."""
        if (length := like.numel() * like.itemsize) > CAPACITY:
            raise ValueError(f"a buffer holds {CAPACITY:,} bytes, not {length:,}; work in pieces")
        return self._buffers.view(like.dtype)[:, : like.numel()].view(self.size, *like.shape)

    def barrier(self) -> None:
        """Wait for every rank. What each wrote before it, all can read after it."""
        if self.exchange(0):
            raise self.abort(OUT_OF_STEP)

    def exchange(self, header: int) -> list[int] | None:
        """A barrier that gives every rank's `header`, unless they are all the same."""
        if self._failure:
            raise RankLost(f"this group cannot be used again: {self._failure}")
        self._count += 1
        try:
            if _arrive(self._lines, self.rank, self.size, self._count, header):
                return None
            self._wait()
        except BaseException as error:  # An interrupt too: the others must not wait for this rank.
            self.abort(self._failure or f"a call was stopped by {type(error).__name__}")
            raise
        headers = [self._words[_header_offset(rank, self._count) // 8] for rank in range(self.size)]
        return headers if len(set(headers)) > 1 else None

    def _wait(self) -> None:
        start = time.monotonic()
        while True:
            waited = time.monotonic() - start
            # Asked first, since a rank may well arrive and then leave.
            gone = [r for r in range(self.size) if r != self.rank and self._segment.has_left(r)]
            missing = [r for r in range(self.size) if not _has_arrived(self._lines, r, self._count)]
            if not missing:
                return
            if lost := [rank for rank in missing if rank in gone]:
                names = " and ".join(f"rank {rank}" for rank in lost)
                raise self.abort(f"{names} died, or left the group")
            if waited > self._timeout:
                raise self.abort(f"rank {missing[0]} did not arrive in {self._timeout:g} s")
            time.sleep(min(waited / 16, _LONGEST_SLEEP))

    def abort(self, reason: str) -> RankLost:
        """Leave the group, so that any rank that waits for this one gets an error."""
        self._failure = reason
        self._segment.leave()
        return RankLost(reason)


# By the group's id, since a WeakKeyDictionary would add a tenth to a short call.
_by_group: dict[int, SharedMemory | None] = {}
os.register_at_fork(after_in_child=_by_group.clear)  # A data loader must not keep it alive.


def of_group(group: ProcessGroup) -> SharedMemory | None:
    """None if the ranks cannot share memory. The first call is itself a collective."""
    try:
        return _by_group[id(group)]
    except KeyError:
        rank, size = group.rank(), group.size()
    weakref.finalize(group, _by_group.pop, id(group), None).atexit = False
    segment = share(group, size * (CAPACITY + _LINE))
    _by_group[id(group)] = SharedMemory(segment, rank, size, timeout_of(group)) if segment else None
    return _by_group[id(group)]


def shared_memory(group: ProcessGroup | None = None) -> SharedMemory:
    """The group's buffers and barrier. Every rank must call this."""
    if shared := of_group(resolve(group)):
        return shared
    raise RuntimeError("the group's ranks do not share memory: that takes one user on a Linux host")
