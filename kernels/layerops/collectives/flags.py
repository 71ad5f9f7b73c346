"""The barrier's flags, in compiled code: Python has no atomic loads or stores.

Each rank writes only its own line: how many barriers it has reached, then its last two notes.
"""

from typing import Any

from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from layerops.cpu.compiling import compile_entry
from layerops.cpu.pointers import read

LINE = 128  # Two cache lines, since processors fetch them in pairs.
_SPINS, _YIELDS = 1000, 1000
_yield = types.ExternalFunction("sched_yield", types.int32())


@intrinsic
def _acquire(typer: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], cgutils.intp_t.as_pointer())
        return builder.load_atomic(pointer, "acquire", 8)

    return int64(int64), emit


@intrinsic
def _release(typer: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], cgutils.intp_t.as_pointer())
        builder.store_atomic(args[1], pointer, "release", 8)

    return types.void(int64, int64), emit


@register_jitable
def note_place(rank: int, count: int) -> int:
    """A rank can be one barrier ahead of another, so its notes alternate between two places."""
    return rank * LINE + 8 + 8 * (count & 1)


def _meet(lines: int, rank: int, size: int, count: int, note: int) -> bool:
    """Arrive at barrier `count`. True if all do so within a moment, and with the same note."""
    _release(lines + note_place(rank, count), note)
    _release(lines + rank * LINE, count)
    tries = 0
    for other in range(size):
        while _acquire(lines + other * LINE) < count:
            tries += 1
            if tries > _SPINS + _YIELDS:
                return False
            if tries > _SPINS:  # It may be waiting for this very core.
                _yield()
        if read(lines + note_place(other, count), int64) != note:
            return False
    return True


def _has_arrived(lines: int, rank: int, count: int) -> bool:
    return _acquire(lines + rank * LINE) >= count


meet = compile_entry(_meet, *[int64] * 5)
has_arrived = compile_entry(_has_arrived, *[int64] * 3)
