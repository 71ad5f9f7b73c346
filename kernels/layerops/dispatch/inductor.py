"""The `compiled` implementation, which torch.compile makes from an op's reference."""

import threading
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from layerops.spec import Spec

_counts: Counter[str] = Counter()
_compile_lock = threading.Lock()


def compilations() -> Counter[str]:
    """How many times each op's `compiled` implementation has compiled, in this process."""
    return _counts.copy()


def copy_function(function: Any, namespace: Any = None, closure: Any = None) -> Any:
    """A copy that shares no cache with the original: Dynamo keeps its caches by code object."""
    copy = types.FunctionType(
        function.__code__.replace(),
        namespace or function.__globals__,
        argdefs=function.__defaults__,
        closure=closure or function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _traced_form(argument: Any) -> Any:
    """With nothing left that Dynamo would compile again for: strides, flags, a float's value."""
    if isinstance(argument, float):
        return torch.tensor(argument, dtype=torch.float64, device="cpu")
    if not isinstance(argument, Tensor):
        return argument
    tensor = argument.detach().contiguous()
    if tensor.storage_offset() or tensor.is_inference():
        tensor = tensor.clone()
    return tensor.view(-1).view(tensor.shape).detach()


def _specialisation(argument: Any) -> Any:
    """What Dynamo compiles apart, even with dynamic shapes."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.device, tuple(size == 1 for size in argument.shape)
    return argument


def compiled(spec: Spec) -> Callable[..., Any]:
    variants: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def counting_backend(graph: Any, inputs: Any) -> Any:
        from torch._inductor.compile_fx import compile_fx

        result = compile_fx(graph, inputs)  # It may raise to make Dynamo trace again.
        _counts[spec.name] += 1
        return result

    def first_call(key: tuple[Any, ...], args: list[Any]) -> Any:
        from torch.fx.experimental import _config

        # Sizes that happen to be equal now must not be taken for one size.
        with _compile_lock, _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            function = copy_function(spec.reference)
            variant = torch.compile(
                function, dynamic=True, fullgraph=True, backend=counting_backend
            )
            result = variant(*args)
            variants[key] = variant
            return result

    def call(args: list[Any]) -> Any:
        if (key := tuple(map(_specialisation, args))) not in variants:
            return first_call(key, args)
        try:
            return variants[key](*args)
        except torch._dynamo.exc.FailOnRecompileLimitHit:  # A new copy has a new allowance.
            return first_call(key, args)

    def run(*args: Any) -> Any:
        if any(isinstance(arg, Tensor) and arg.numel() == 0 for arg in args):
            return spec.reference(*args)
        leading = args[0].shape[:-1]
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            flat = [arg.reshape(-1, arg.shape[-1]) for arg in args[: spec.rowwise]]
            result = call([_traced_form(arg) for arg in (*flat, *args[spec.rowwise :])])
        return tree_map(lambda out: out.view(*leading, -1), result) if spec.rowwise else result

    return run
