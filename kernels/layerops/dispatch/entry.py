"""Makes an op's public function, which takes a fast path if it can, and else the slow one."""

import sys
import types
from collections.abc import Callable
from functools import partial, wraps
from inspect import Parameter
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from layerops.cpu.forks import prepare_for_forks
from layerops.dispatch.op import Op
from layerops.dispatch.scope import DEFAULT, current
from layerops.memory import is_readable

_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_OPTIONAL = Tensor | None

prepare_for_forks()


def _as_scalar(parameter: Parameter, arg: Any) -> Any:
    """Kernels and torch's schemas take only Python's own numbers."""
    if isinstance(arg, np.generic | np.ndarray) and arg.ndim == 0:
        arg = arg.item()
    if isinstance(arg, Real):
        return parameter.annotation(arg)
    if isinstance(arg, Tensor | torch.SymFloat | torch.SymInt | torch.SymBool):
        return arg
    kind = "True or False" if parameter.annotation is bool else "a number"
    raise TypeError(f"{parameter.name} must be {kind}, not {type(arg).__name__}")


def _checked(parameter: Parameter, arg: Any) -> Any:
    kind = parameter.annotation
    if kind is float or kind is bool:
        return arg if type(arg) is kind else _as_scalar(parameter, arg)
    if isinstance(arg, Tensor):
        if arg.is_nested and arg.layout is torch.strided:  # It has no shape to check.
            raise TypeError(f"{parameter.name} is nested; give it layout=torch.jagged, or pad it")
    elif kind is Tensor or (kind == _OPTIONAL and arg is not None):
        raise TypeError(f"{parameter.name} must be a tensor, not {type(arg).__name__}")
    return arg


def is_transformed() -> bool:
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced(tensors: list[Tensor]) -> bool:
    """By a tracer, a subclass or autograd, to which a kernel on raw pointers is invisible."""
    return bool(
        _is_tracing()
        or _len_torch_dispatch_stack()
        or (is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or not _PLAIN.issuperset(map(type, tensors))
    )


def needs_dispatcher(tensors: list[Tensor]) -> bool:
    """As `is_traced`, or by a part of torch's dispatcher, which gives their memory its meaning."""
    return is_traced(tensors) or not all(map(is_readable, tensors))


def slow_path(op: Op, *args: Any) -> Any:
    args = tuple(map(_checked, op.signature.parameters.values(), args))
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    choice = current.get().choices.get(op.name)
    transformed = is_transformed()
    if not (transformed or is_traced(tensors)):
        return op.run(*args)
    if choice in (None, "reference"):
        return op.run_reference(*args)
    if transformed:
        raise RuntimeError(f"{op.name}: only the reference runs under torch.func or forward AD")
    return op.traceable(*args)


# At one row a call is all overhead, and `*args` with a loop over them would be a third of it.
_SOURCE = """
def {name}({parameters}):
    if is_dynamo_compiling():
        if {has_numpy}:
            return outside_the_graph({parameters})
        return traceable({traced})
    if (
        {are_plain}
        and scope() is DEFAULT
        and forward_ad._current_level < 0
        and not (_len_torch_dispatch_stack() or _is_tracing())
        and not _are_functorch_transforms_active()
        and not (is_grad_enabled() and ({need_gradients}))
    ):
        if {first}.is_cpu:
            try:
                result = cpu_fast_path({arguments})
            except RuntimeError:  # It makes its output first, which a sparse input may not allow.
                result = None
            if result is not None:
                {count_cpu}
                return result
        elif {first}.is_cuda and (result := cuda_fast_path({arguments})) is not None:
            {count_cuda}
            return result
    return fallback({parameters})
"""
_IS_PLAIN = {
    Tensor: "type({0}) in _PLAIN",
    _OPTIONAL: "({0} is None or type({0}) in _PLAIN)",
    float: "type({0}) is float",
    bool: "type({0}) is bool",
}
# To Dynamo a NumPy scalar is an array, whose value it does not know.
_IS_NUMPY = dict.fromkeys((float, bool), "isinstance({0}, np.ndarray)")
_NEEDS_GRADIENT = {
    Tensor: "{0}.requires_grad",
    _OPTIONAL: "({0} is not None and {0}.requires_grad)",
}


def generate_entry(
    op: Op, traceable: Callable[..., Any], fallback: Callable[..., Any], at_site: bool = False
) -> Any:
    """For the op's own parameters, so that the usual call is shortest.

    `at_site` puts a `CallSite` before them, which counts the calls that take a fast path.
    """
    name, parameters = op.name, op.signature.parameters
    arguments = ", ".join(parameters)

    def tests(forms: dict[Any, str]) -> list[str]:
        kinds = ((each, p.annotation) for each, p in parameters.items())
        return [forms[kind].format(each) for each, kind in kinds if kind in forms]

    others = [f"{each} is None" for each, p in parameters.items() if p.annotation not in _IS_PLAIN]
    source = _SOURCE.format(
        name=name,
        arguments=arguments,
        parameters="site, " * at_site + arguments,
        traced="site.key, " * at_site + arguments,
        has_numpy=" or ".join(tests(_IS_NUMPY)) or "False",
        are_plain=" and ".join(["site.has_fast_path"] * at_site + tests(_IS_PLAIN) + others),
        need_gradients=" or ".join(tests(_NEEDS_GRADIENT)),
        first=next(each for each, p in parameters.items() if p.annotation is Tensor),
        count_cpu="site.cpu_calls += 1" * at_site,
        count_cuda="site.cuda_calls += 1" * at_site,
    )

    def load_fast_path(device: str, *args: Any) -> Any:
        names[f"{device}_fast_path"] = fast_path = op.fast_path(device) or (lambda *args: None)
        return fast_path(*args)

    # A module of its own, which Dynamo imports by name to guard on these.
    home = f"{__name__}_{name}" + "_at_site" * at_site
    names = vars(sys.modules.setdefault(home, types.ModuleType(home)))
    names |= {key: value for key, value in globals().items() if not key.startswith("__")}
    names |= {"traceable": traceable, "fallback": fallback}
    names["outside_the_graph"] = torch._disable_dynamo(lambda *args: fallback(*args))
    names |= {f"{device}_fast_path": partial(load_fast_path, device) for device in ("cpu", "cuda")}
    names |= {"scope": current.get, "DEFAULT": DEFAULT, "is_dynamo_compiling": is_dynamo_compiling}
    exec(compile(source, f"<string> layerops.{name}", "exec"), names)
    names[name].__defaults__ = op.spec.reference.__defaults__
    return names[name]


def public_function(op: Op) -> Callable[..., Any]:
    call: Any = wraps(op.spec.reference)(generate_entry(op, op.traceable, partial(slow_path, op)))
    call.__module__ = "layerops"  # Where pickle finds it.
    return call
