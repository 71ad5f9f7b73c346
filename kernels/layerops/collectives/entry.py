"""The public `all_reduce`, and its registration with torch.library for tracers and autograd."""

import importlib
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from layerops.dispatch.entry import is_traced, is_transformed
from layerops.dispatch.registry import COLLECTIVES

if TYPE_CHECKING:  # Some builds of torch have no distributed package.
    from torch.distributed import ProcessGroup


NAME = "all_reduce"


@cache
def _implementations() -> Any:
    """Imported on first use, since it loads Numba."""
    return importlib.import_module("layerops.collectives.implementations")


COLLECTIVES[NAME] = lambda name: _implementations().require(name)


@torch.library.custom_op("layerops::all_reduce", mutates_args=())
def _traceable(x: Tensor, group_name: str) -> Tensor:
    resolve: Any = torch.distributed.distributed_c10d._resolve_process_group
    return _implementations().run(x, resolve(group_name) if group_name else None).contiguous()


def _remember_group(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.group_name = inputs[1]


_traceable.register_fake(lambda x, group_name: x.new_empty(x.shape))
# Each rank's input reaches every rank's output, so its gradient is the sum of theirs.
_traceable.register_autograd(
    lambda ctx, incoming: (_traceable(incoming, ctx.group_name), None),
    setup_context=_remember_group,
)


def all_reduce(x: Tensor, group: "ProcessGroup | None" = None) -> Tensor:
    """The sum of `x` over the group's ranks, as a new tensor with the same bits on each."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"x must be a dense tensor, not {'nested' if x.is_nested else x.layout}")
    if not is_dynamo_compiling():
        if is_transformed():
            raise RuntimeError("all_reduce does not run under torch.func or forward AD")
        if not (x.is_meta or is_traced([x])):
            return _implementations().run(x, group)
    return _traceable(x, "" if group is None else group.group_name)
