"""A torch.distributed group, and all-reduce through its own backend, such as Gloo or NCCL."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from layerops.spec import widened


def resolve(group: ProcessGroup | None) -> ProcessGroup:
    if group is None and (group := dist.group.WORLD) is None:
        raise RuntimeError("there is no process group; call torch.distributed.init_process_group")
    if isinstance(group, ProcessGroup):
        return group
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of the group")
    raise TypeError(f"group must be a torch.distributed group, not {type(group).__name__}")


def timeout_of(group: ProcessGroup) -> float:
    """In seconds. torch has no public way to read it."""
    try:
        return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
    except (RuntimeError, AttributeError):
        return dist.default_pg_timeout.total_seconds()


def accumulation_dtype(dtype: torch.dtype, size: int) -> torch.dtype:
    """torch's collectives round after each addition, which is only right if there is just one."""
    is_half = dtype in (torch.float16, torch.bfloat16)
    return torch.float32 if is_half and size > 2 else dtype


def sum_in_order(*parts: Tensor) -> Tensor:
    """The definition: add in rank order, in float32 or wider, and round once."""
    terms = [widened(part) if part.is_floating_point() else part for part in parts]
    return sum(terms[1:], terms[0].clone()).to(parts[0].dtype)


def reference(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    x = x.contiguous()
    parts = [torch.empty_like(x) for _ in range(resolve(group).size())]
    dist.all_gather(parts, x, group)
    return sum_in_order(*parts)


def backend(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    dtype = accumulation_dtype(x.dtype, resolve(group).size())
    total = x.to(dtype, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(x.dtype)
