"""An op is a list of implementations, in order of priority. `select` picks one for each call."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerops.dispatch import scope
from layerops.dispatch.traits import call_on_copies, traits_of

Args = tuple[Any, ...]
DTYPES = frozenset(each for each in vars(torch).values() if isinstance(each, torch.dtype))


class Unsupported(RuntimeError):
    """An implementation that was asked for by name cannot take this input."""


@dataclass(eq=False)
class Implementation:
    op: str
    name: str
    function: Any  # A subclass may load it on first use.
    device: str | None = None  # "cpu" or "cuda". With None, it supports every call.
    dtypes: Container[torch.dtype] = DTYPES
    prefers: Callable[..., bool] | None = None  # Of the calls that it supports; None is all.

    def unsupported_reason(self, args: Args) -> str | None:
        if self.device is None:
            return None
        if not (args[0].is_cpu if self.device == "cpu" else args[0].is_cuda):
            home = "the CPU" if self.device == "cpu" else "a GPU"
            return f"{self.name} runs on {home}, and the input is on {args[0].device}"
        for arg in args:
            if isinstance(arg, Tensor) and arg.dtype not in self.dtypes:
                return f"{self.name} does not take {arg.dtype}"
        return None

    def is_preferred(self, args: Args) -> bool:
        return (prefers := self.prefers) is None or prefers(*args)

    def run(self, args: Args) -> Any:
        scope.count(self.op, self.name)
        return self.function(*args)

    def recover(self, error: Exception, args: Args, fallback: Callable[[], Any]) -> Any:
        """After `run` has raised. `fallback` runs the call on the rest of the list."""
        raise error

    def fast_path(self) -> Callable[..., Any] | None:
        """A function that checks its own arguments, and gives None for a call that it declines."""
        return None


def select(
    implementations: Sequence[Implementation], args: Args, name: str | None = None
) -> Implementation:
    """The one of that name, or else the first that supports the call and is preferred for it.

    So those that follow one that takes every call run only by name.
    """
    for each in implementations:
        if name is None:
            if not each.unsupported_reason(args) and each.is_preferred(args):
                return each
        elif each.name == name:
            if reason := each.unsupported_reason(args):
                raise Unsupported(f"{each.op}: {reason}")
            return each
    raise LookupError(f"there is no implementation {name!r}")


def dispatch(implementations: Sequence[Implementation], args: Args) -> Any:
    """Run the call on the implementation that `select` picks, or on a later one if that fails."""
    chosen = select(implementations, args)
    try:
        return chosen.run(args)
    except Exception as error:
        rest = implementations[implementations.index(chosen) + 1 :]
        return chosen.recover(error, args, partial(dispatch, rest, args))


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


class UserKernel(Implementation):
    """A callable of the user's. It may call its own op, which then runs as `nested(args)` says."""

    def __init__(self, op: str, function: Any, nested: Callable[[Args], str | None]) -> None:
        super().__init__(op, name_of(function), function)
        self._nested = nested

    def unsupported_reason(self, args: Args) -> str | None:
        supports = traits_of(self.function).supports
        return None if supports is None or supports(*args) else "outside its `supports`"

    def run(self, args: Args) -> Any:
        return self._call(args, {})

    def _call(self, args: Args, tuned: dict[str, Any]) -> Any:
        scope.count(self.op, name_of(self.function))
        with scope.extended({self.op: self._nested(args)}):
            return call_on_copies(self.function, args, tuned)
