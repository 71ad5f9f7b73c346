"""All-reduces whose verdict is known."""

import ctypes
import time

import torch
import torch.distributed as dist

import layerops
from layerops.collectives.shared import shared_memory


def correct(x, group):
    shared = shared_memory(group)
    buffers = shared.buffers(x)
    buffers[shared.rank].copy_(x)
    shared.barrier()
    out = buffers.float().sum(0).to(x.dtype)
    shared.barrier()
    return out


@layerops.kernel(mutates="x", supports=lambda x, group: x.is_contiguous())
def in_place(x, group):
    dist.all_reduce(x, group=group)


def reads_early_within_one_line(x, group):
    """No pause between lines can part its last barrier from its read, as in compiled code."""
    s = shared_memory(group)
    b = s.buffers(x)
    return (b[s.rank].copy_(x), s.barrier(), b.sum(0))[-1]


def own_share_first(x, group):
    parts = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(parts, x, group)
    return sum(parts[group.rank() :] + parts[: group.rank()])


def averages(x, group):
    return layerops.all_reduce(x, group) / group.size()


def undeclared_in_place(x, group):
    dist.all_reduce(x, group=group)
    return x


_KEPT = {}


def keeps_its_output(x, group):
    return _KEPT.setdefault(x.shape, torch.empty_like(x)).copy_(layerops.all_reduce(x, group))


def crashes_on_one_rank(x, group):
    if group.rank() == 1:
        ctypes.string_at(0)
    return layerops.all_reduce(x, group)


def raises_on_one_rank(x, group):
    if group.rank() == 1:
        raise ValueError("no good")
    return layerops.all_reduce(x, group)


def hangs_on_one_rank(x, group):
    out = layerops.all_reduce(x, group)
    while group.rank() == 1:
        time.sleep(1)
    return out
