"""The `compiled` implementation, which torch.compile makes from an op's reference."""

import types
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from layerops.spec import Spec


def _specialisation(argument: Any) -> Any:
    """What Dynamo compiles apart, even with dynamic shapes."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.device, tuple(size == 1 for size in argument.shape)
    return None if isinstance(argument, float) else argument


def compiled(spec: Spec) -> Callable[..., Any]:
    @cache
    def variant(key: tuple[Any, ...]) -> Callable[..., Any]:
        # Dynamo's recompile limit counts by code object, so each variant gets its own.
        source = spec.reference
        copy = types.FunctionType(source.__code__.replace(), source.__globals__)
        return torch.compile(copy, dynamic=True, fullgraph=True)

    def run(*args: Any) -> Any:
        if any(isinstance(arg, Tensor) and arg.numel() == 0 for arg in args):
            return spec.reference(*args)
        leading = args[0].shape[:-1]
        flat = [arg.reshape(-1, arg.shape[-1]) for arg in args[: spec.rowwise]]
        packed = [
            arg.contiguous().detach() if isinstance(arg, Tensor) else arg
            for arg in (*flat, *args[spec.rowwise :])
        ]
        with torch.no_grad():
            result = variant(tuple(map(_specialisation, packed)))(*packed)
        return tree_map(lambda out: out.view(*leading, -1), result) if spec.rowwise else result

    return run
