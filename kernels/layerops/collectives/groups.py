"""What the collectives need to know of a torch.distributed group."""

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup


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


def adding_dtype(dtype: torch.dtype, size: int) -> torch.dtype:
    """torch's collectives round after each addition, which is only right if there is just one."""
    is_half = dtype in (torch.float16, torch.bfloat16)
    return torch.float32 if is_half and size > 2 else dtype
