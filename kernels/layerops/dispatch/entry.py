"""Makes an op's public function, which sends each call down the shortest path that is right."""

import sys
import types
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


def is_transformed() -> bool:
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched(tensors: list[Tensor]) -> bool:
    """By a tracer, a subclass or autograd, to which a kernel on raw pointers is invisible."""
    return bool(
        _is_tracing()
        or _len_torch_dispatch_stack()
        or (is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or any(type(tensor) not in _PLAIN for tensor in tensors)
    )


def _general(op: Op, args: tuple[Any, ...]) -> Any:
    _check_types(op, args)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    choice = current.get().choices.get(op.spec.name)
    transformed = is_transformed()
    if not (transformed or is_watched(tensors)):
        return op.run(*args)
    if choice in (None, "reference"):
        return op.run_reference(*args)
    if transformed:
        raise RuntimeError(
            f"{op.spec.name}: only the reference runs under torch.func or forward AD"
        )
    return op.traceable(*args)


# At one row a call is all overhead, and `*args` with a loop over them would be a third of it.
_SOURCE = """
def {name}({arguments}):
    if is_dynamo_compiling():
        return traceable({arguments})
    if (
        {are_plain}
        and scope() is DEFAULT
        and forward_ad._current_level < 0
        and not (_len_torch_dispatch_stack() or _is_tracing())
        and not _are_functorch_transforms_active()
        and not (({need_gradients}) and is_grad_enabled())
        and {first}.is_cpu
        and (result := shortcut({arguments})) is not None
    ):
        return result
    return _general(op, ({arguments},))
"""


def public_function(op: Op) -> Callable[..., Any]:
    """Written out for the op's own parameters, so that the usual CPU call is shortest."""
    name, parameters = op.spec.name, op.signature.parameters
    tensors = [each for each, p in parameters.items() if p.annotation is Tensor]
    tests = {Tensor: "type({}) in _PLAIN", float: "type({}) is float", bool: "type({}) is bool"}
    source = _SOURCE.format(
        name=name,
        arguments=", ".join(parameters),
        are_plain=" and ".join(
            tests.get(p.annotation, "{} is None").format(each) for each, p in parameters.items()
        ),
        need_gradients=" or ".join(f"{each}.requires_grad" for each in tensors),
        first=tensors[0],
    )

    def find_shortcut(*args: Any) -> Any:
        names["shortcut"] = op.shortcut() or (lambda *args: None)
        return names["shortcut"](*args)

    # A module of its own, which Dynamo imports by name to guard on these.
    module = sys.modules[f"{__name__}_{name}"] = types.ModuleType(f"{__name__}_{name}")
    names = vars(module)
    names |= {key: value for key, value in globals().items() if not key.startswith("__")}
    names |= {"op": op, "traceable": op.traceable, "shortcut": find_shortcut, "scope": current.get}
    names |= {"DEFAULT": DEFAULT, "is_dynamo_compiling": is_dynamo_compiling}
    exec(compile(source, f"<string> layerops.{name}", "exec"), names)
    call: Any = wraps(op.spec.reference)(names[name])
    call.__defaults__ = op.spec.reference.__defaults__
    call.__module__ = "layerops"  # Where pickle finds it.
    return call
