"""One op and its implementations: which runs for a given call."""

import importlib
import importlib.util
import inspect
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from layerops.dispatch import library, scope
from layerops.dispatch.compiled import compiled
from layerops.dispatch.limits import limits_of
from layerops.spec import FLOATS, Spec

_TUNED_MODULES = {"numba": "cpu", "triton": "gpu"}


class Unsupported(RuntimeError):
    """An implementation that was asked for by name cannot take this input."""


@cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


class Op:
    def __init__(self, spec: Spec, package: str) -> None:
        self.spec = spec
        self.package = package
        self.signature = inspect.signature(spec.reference)
        self.traceable = library.register(spec, self.run)
        self._loaded = {"reference": spec.reference, "compiled": compiled(spec)}

    def tuned(self, name: str, function: str) -> Callable[..., Any] | None:
        """A function of this op's `cpu.py` or `gpu.py`, which are imported on first use."""
        module = f"{self.package}.{_TUNED_MODULES[name]}"
        if not (_is_installed(name) and _is_installed(module)):
            return None
        return getattr(importlib.import_module(module), function, None)

    def implementation(self, name: str) -> Callable[..., Any] | None:
        if name not in self._loaded and name in _TUNED_MODULES:
            self._loaded[name] = self.tuned(name, self.spec.name)  # type: ignore[assignment]
        return self._loaded.get(name)

    @cached_property
    def names(self) -> tuple[str, ...]:
        known = ("reference", "compiled", *_TUNED_MODULES)
        return tuple(name for name in known if self.implementation(name))

    def require(self, name: str) -> None:
        if self.implementation(name):
            return
        if name in _TUNED_MODULES and not _is_installed(name):
            raise ValueError(f"the {name} implementation needs `pip install {name}`")
        raise ValueError(
            f"{self.spec.name} has no implementation {name!r}; it has {', '.join(self.names)}"
        )

    def obstacle(self, name: str, args: tuple[Any, ...]) -> str | None:
        """Why the named implementation cannot take these arguments, if it cannot."""
        if name not in _TUNED_MODULES:
            return None
        if not (args[0].is_cpu if name == "numba" else args[0].is_cuda):
            home = "the CPU" if name == "numba" else "a GPU"
            return f"{name} runs on {home}, and the input is on {args[0].device}"
        for arg in args:
            if isinstance(arg, Tensor) and arg.is_floating_point() and arg.dtype not in FLOATS:
                return f"{name} does not take {arg.dtype}"
        return None if self.implementation(name) else f"there is no {name} kernel"

    def run(self, *args: Any) -> Any:
        """Run the chosen implementation on plain tensors, outside autograd."""
        self.spec.validate(*args)
        args = tuple(arg.resolve_neg() if isinstance(arg, Tensor) else arg for arg in args)
        choice = scope.current.get().choices.get(self.spec.name)
        if callable(choice):
            supports = limits_of(choice).supports
            if supports is None or supports(*args):
                return self._run_callable(choice, args)
            choice = None
        if choice is None:
            fitting = (name for name in _TUNED_MODULES if not self.obstacle(name, args))
            choice = next(fitting, "reference")
        elif reason := self.obstacle(choice, args):
            raise Unsupported(f"{self.spec.name}: {reason}")
        self._count(choice)
        return self._loaded[choice](*args)

    def run_reference(self, *args: Any) -> Any:
        self.spec.validate(*args)
        self._count("reference")
        return self.spec.reference(*args)

    def _run_callable(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        self._count(getattr(function, "__name__", type(function).__name__))
        written = written_positions(function, len(args))
        # Ops leave their inputs alone, so a kernel that works in place gets copies.
        args = tuple(arg.clone() if i in written else arg for i, arg in enumerate(args))
        with scope.extended({self.spec.name: None}):  # It may call the op that it stands in for.
            result = function(*args)
        if result is None and written:
            return tuple(args[i] for i in written) if len(written) > 1 else args[written[0]]
        return result

    def _count(self, name: str) -> None:
        for calls in scope.current.get().records:
            calls[self.spec.name, name] += 1


def written_positions(function: Callable[..., Any], arity: int) -> list[int]:
    """The positions of the arguments that `function` declares it overwrites."""
    mutates = limits_of(function).mutates
    if not mutates:
        return []
    target = function.forward if isinstance(function, torch.nn.Module) else function
    parameters = list(inspect.signature(target).parameters)[:arity]
    if unknown := [name for name in mutates if name not in parameters]:
        raise TypeError(f"mutates names {unknown[0]!r}, which is not one of {parameters}")
    return [parameters.index(name) for name in mutates]
