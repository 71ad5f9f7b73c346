"""What a kernel declares about itself. Production and the workbench both obey it."""

import inspect
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


@dataclass(frozen=True)
class KernelTraits:
    supports: Callable[..., bool] | None = None
    mutates: tuple[str, ...] = ()
    tf32: bool = False


_UNDECLARED = KernelTraits()


def kernel(
    *,
    supports: Callable[..., bool] | None = None,
    mutates: str | Iterable[str] = (),
    tf32: bool = False,
) -> Callable[[Kernel], Kernel]:
    """Declare a kernel's traits.

    `supports` takes the kernel's arguments and says whether it handles them. `mutates` names the
    arguments it overwrites; if it returns nothing, those are its results, in that order. `tf32`
    says that it multiplies float32 matrices in TF32 on purpose.
    """
    names = (mutates,) if isinstance(mutates, str) else tuple(mutates)
    traits = KernelTraits(supports, names, tf32)

    def declare(function: Kernel) -> Kernel:
        # Pickled candidates, in histories and in generated tests, hold this attribute's name.
        function.kernel_limits = traits  # type: ignore[attr-defined]
        return function

    return declare


def forward_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.forward if isinstance(function, torch.nn.Module) else function


def traits_of(function: Callable[..., Any]) -> KernelTraits:
    forward = getattr(function, "forward", None)
    own = getattr(function, "kernel_limits", None)
    return own or getattr(forward, "kernel_limits", _UNDECLARED)


def written_positions(
    function: Callable[..., Any], arity: int, named: Container[str] = ()
) -> list[int]:
    """The positions of the arguments that `function` declares it overwrites."""
    mutates = [name for name in traits_of(function).mutates if name not in named]
    if not mutates:
        return []
    parameters = list(inspect.signature(forward_of(function)).parameters)[:arity]
    if unknown := [name for name in mutates if name not in parameters]:
        raise TypeError(f"mutates names {unknown[0]!r}, which is not one of {parameters}")
    return [parameters.index(name) for name in mutates]


def call_on_copies(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Ops leave their inputs alone, so a kernel that works in place gets copies."""
    if not (mutates := traits_of(function).mutates):
        return function(*args, **kwargs)
    written = written_positions(function, len(args), kwargs)
    args = tuple(arg.clone() if at in written else arg for at, arg in enumerate(args))
    kwargs = {name: arg.clone() if name in mutates else arg for name, arg in kwargs.items()}
    if (result := function(*args, **kwargs)) is not None:
        return result
    positions = iter(written)
    results = tuple(kwargs[name] if name in kwargs else args[next(positions)] for name in mutates)
    return results if len(results) > 1 else results[0]
