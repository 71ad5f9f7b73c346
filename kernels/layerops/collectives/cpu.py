"""All-reduce through shared memory. A long tensor goes in pieces that stay in the caches."""

from torch import Tensor, empty_like
from torch.distributed import ProcessGroup

from layerops.collectives.shared import CAPACITY, shared_memory
from layerops.collectives.sums import adder, copy, prepare

_PIECE = 2**20
_CACHE_LINE = 64


def one_shot(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Each rank sums every rank's buffer."""
    shared, x = shared_memory(group), x.contiguous()
    out, add = empty_like(x), adder(x.dtype)
    source, target, end = x.data_ptr(), out.data_ptr(), x.nbytes
    prepare(target, end)
    for at in range(0, end, _PIECE):
        length = min(_PIECE, end - at)
        shared.barrier()  # Nobody is still reading the last piece.
        copy(shared.address + shared.rank * CAPACITY, source + at, length)
        shared.barrier()  # Every piece is written.
        add(target + at, shared.address, shared.size, CAPACITY, length)
    return out


def two_shot(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Each rank sums its own part of every buffer, then collects the others' sums."""
    shared, x = shared_memory(group), x.contiguous()
    out, add = empty_like(x), adder(x.dtype)
    source, target, end = x.data_ptr(), out.data_ptr(), x.nbytes
    prepare(target, end)
    own = shared.address + shared.rank * CAPACITY
    for at in range(0, end, _PIECE):
        length = min(_PIECE, end - at)
        part = length // shared.size // _CACHE_LINE * _CACHE_LINE
        edges = [*(rank * part for rank in range(shared.size)), length]  # The last takes the rest.
        start, stop = edges[shared.rank : shared.rank + 2]
        shared.barrier()  # Nobody is still reading the last piece.
        copy(own, source + at, length)
        shared.barrier()  # Every piece is written.
        add(own + start, shared.address + start, shared.size, CAPACITY, stop - start)
        shared.barrier()  # Every part is summed.
        for rank in range(shared.size):
            start, stop = edges[rank : rank + 2]
            copy(target + at + start, shared.address + rank * CAPACITY + start, stop - start)
    return out
