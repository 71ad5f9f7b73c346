"""All-reduce through shared memory. A long tensor goes in pieces that stay in the caches."""

from torch import Tensor, empty_like
from torch.distributed import ProcessGroup

from layerops.collectives.shared import CAPACITY, shared_memory
from layerops.collectives.sums import adder, copy, prepare

_PIECE = 2**20
_CACHE_LINE = 64


def one_shot(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Each rank sums the whole of every rank's input."""
    shared, x = shared_memory(group), x.contiguous()
    out, add = empty_like(x), adder(x.dtype, shared.size, False)
    source, target, end = x.data_ptr(), out.data_ptr(), x.nbytes
    prepare(target, end)
    for at in range(0, end, _PIECE):
        length = min(_PIECE, end - at)
        copy(shared.address + shared.rank * CAPACITY, source + at, length)
        shared.barrier()  # Every buffer is written.
        add(target + at, source + at, shared.address, CAPACITY, shared.rank, length)
        shared.barrier()  # Nobody is still reading, so the buffers may be written again.
    return out


def two_shot(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Each rank sums one part, and writes that sum over the terms in the others' buffers."""
    shared, x = shared_memory(group), x.contiguous()
    out, add = empty_like(x), adder(x.dtype, shared.size, True)
    source, target, end = x.data_ptr(), out.data_ptr(), x.nbytes
    prepare(target, end)
    rank, own = shared.rank, shared.address + shared.rank * CAPACITY
    for at in range(0, end, _PIECE):
        length = min(_PIECE, end - at)
        part = length // shared.size // _CACHE_LINE * _CACHE_LINE
        start = rank * part
        stop = length if rank == shared.size - 1 else start + part
        terms, sums = source + at, target + at
        copy(own, terms, start)
        copy(own + stop, terms + stop, length - stop)
        shared.barrier()  # Every buffer is written.
        add(sums + start, terms + start, shared.address + start, CAPACITY, rank, stop - start)
        shared.barrier()  # Every part is summed.
        copy(sums, own, start)
        copy(sums + stop, own + stop, length - stop)
    return out
