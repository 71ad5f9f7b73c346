"""Makes an op's public function, which sends each call down the shortest path that is right."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from layerops.dispatch.op import Op
from layerops.dispatch.scope import DEFAULT, current

_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def _check_types(op: Op, args: tuple[Any, ...]) -> None:
    for parameter, arg in zip(op.signature.parameters.values(), args):
        if parameter.annotation is Tensor and not isinstance(arg, Tensor):
            raise TypeError(f"{parameter.name} must be a tensor, not {type(arg).__name__}")


def _general(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs or len(args) != len(op.signature.parameters):
        bound = op.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        args = bound.args
    _check_types(op, args)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    choice = current.get().choices.get(op.spec.name)
    # A kernel that reads raw pointers is invisible to all of these.
    transformed = _are_functorch_transforms_active() or forward_ad._current_level >= 0
    observed = (
        _is_tracing()
        or _len_torch_dispatch_stack()
        or (is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or any(type(tensor) not in _PLAIN for tensor in tensors)
    )
    if not (transformed or observed):
        return op.run(*args)
    if choice in (None, "reference"):
        return op.run_reference(*args)
    if transformed:
        raise RuntimeError(
            f"{op.spec.name}: only the reference runs under torch.func or forward AD"
        )
    return op.traceable(*args)


def public_function(op: Op) -> Callable[..., Any]:
    """At one row a call is all overhead, so the usual CPU call takes as few steps as it can."""
    annotations = [parameter.annotation for parameter in op.signature.parameters.values()]
    arity, traceable, scope = len(annotations), op.traceable, current.get

    def find_shortcut(*args: Any) -> Any:
        nonlocal shortcut
        shortcut = op.tuned("numba", f"try_{op.spec.name}") or (lambda *args: None)
        return shortcut(*args)

    shortcut: Callable[..., Any] = find_shortcut

    @wraps(op.spec.reference)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return traceable(*args, **kwargs)
        if (
            not kwargs
            and len(args) == arity
            and scope() is DEFAULT
            and forward_ad._current_level < 0
            and not (_len_torch_dispatch_stack() or _is_tracing())
            and not _are_functorch_transforms_active()
        ):
            position = 0
            for arg in args:
                if annotations[position] is not Tensor:
                    if type(arg) is not annotations[position]:
                        break
                elif type(arg) not in _PLAIN or (arg.requires_grad and is_grad_enabled()):
                    break
                position += 1
            else:
                if args[0].is_cpu and (result := shortcut(*args)) is not None:
                    return result
        return _general(op, args, kwargs)

    call.__module__ = "layerops"  # Where pickle finds it.
    return call
