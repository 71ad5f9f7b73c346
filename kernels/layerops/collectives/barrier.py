"""The barrier's flags, in compiled code: Python has no atomic loads or stores.

Each rank writes only its own line: how many barriers it has reached, then its last two headers.
"""

from typing import Any

from numba import int64, types
from numba.core import cgutils
from numba.extending import register_jitable

from layerops.cpu.jit import compile_entry
from layerops.cpu.pointers import lowered, pointer, read

LINE = 128  # Two cache lines, since processors fetch them in pairs.
_SPINS, _YIELDS = 1000, 1000
_yield = types.ExternalFunction("sched_yield", types.int32())


@lowered(int64, int64)
def _acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(pointer(builder, address, cgutils.intp_t), "acquire", 8)


@lowered(types.void, int64, int64)
def _release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, pointer(builder, address, cgutils.intp_t), "release", 8)


@register_jitable
def header_offset(rank: int, count: int) -> int:
    """A rank can be one barrier ahead of another, so its headers alternate between two slots."""
    return rank * LINE + 8 + 8 * (count & 1)


@compile_entry
def arrive(lines: int, rank: int, size: int, count: int, header: int) -> bool:
    """Arrive at barrier `count`. True if all do so within a moment, and with the same header."""
    _release(lines + header_offset(rank, count), header)
    _release(lines + rank * LINE, count)
    tries = 0
    for other in range(size):
        while _acquire(lines + other * LINE) < count:
            tries += 1
            if tries > _SPINS + _YIELDS:
                return False
            if tries > _SPINS:  # It may be waiting for this very core.
                _yield()
        if read(lines + header_offset(other, count), int64) != header:
            return False
    return True


@compile_entry
def has_arrived(lines: int, rank: int, count: int) -> bool:
    return _acquire(lines + rank * LINE) >= count
