"""All-reduce through the group's own back end, such as Gloo or NCCL."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from layerops.collectives import groups
from layerops.spec import widened


def sum_in_order(*parts: Tensor) -> Tensor:
    """The definition: add in rank order, in float32 or wider, and round once."""
    terms = [widened(part) if part.is_floating_point() else part for part in parts]
    return sum(terms[1:], terms[0].clone()).to(parts[0].dtype)


def reference(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    x = x.contiguous()
    parts = [torch.empty_like(x) for _ in range(groups.resolve(group).size())]
    dist.all_gather(parts, x, group)
    return sum_in_order(*parts)


def backend(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    dtype = groups.adding_dtype(x.dtype, groups.resolve(group).size())
    total = x.to(dtype, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(x.dtype)
