"""All-reduce on torch's symmetric memory. It has never run on GPUs, so it runs only by name."""

import weakref

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from layerops.collectives.backend import accumulation_dtype, resolve

_CAPACITY = 8 * 2**20
_ALIGNMENT = 16  # Of the size, at which torch's kernels use their widest loads.
_buffers: weakref.WeakKeyDictionary[ProcessGroup, Tensor] = weakref.WeakKeyDictionary()


def _one_shot_bytes(size: int) -> int:
    """Where vLLM changes from one shot to two."""
    return _CAPACITY + 1 if size == 2 else 512 * 1024 if size <= 4 else 256 * 1024


def symmetric(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    from torch.distributed import _symmetric_memory as symmetric_memory  # It is private to torch.

    group = resolve(group)
    if group not in _buffers:
        with torch.inference_mode(False):
            _buffers[group] = symmetric_memory.empty(_CAPACITY, dtype=torch.uint8, device=x.device)
        symmetric_memory.rendezvous(_buffers[group], group)
    # torch's kernels take only float32 and bfloat16. They begin and end with a barrier.
    is_bfloat16 = accumulation_dtype(x.dtype, group.size()) == torch.bfloat16
    buffer = _buffers[group].view(torch.bfloat16 if is_bfloat16 else torch.float32)
    step = _ALIGNMENT // buffer.itemsize
    source, out = x.reshape(-1), x.new_empty(x.shape)
    for at in range(0, len(source), len(buffer)):
        count = min(len(buffer), len(source) - at)
        staged = buffer[: -(-count // step) * step]
        staged[:count].copy_(source[at : at + count])
        if staged.nbytes < _one_shot_bytes(group.size()):
            total = torch.ops.symm_mem.one_shot_all_reduce(staged, "sum", group.group_name)
        else:
            total = torch.ops.symm_mem.two_shot_all_reduce_(staged, "sum", group.group_name)
        out.view(-1)[at : at + count].copy_(total[:count])
    return out
