"""What a kernel declares about itself. Production and the workbench both obey it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


@dataclass(frozen=True)
class Limits:
    supports: Callable[..., bool] | None = None
    mutates: tuple[str, ...] = ()
    tf32: bool = False


def kernel(
    *,
    supports: Callable[..., bool] | None = None,
    mutates: str | Iterable[str] = (),
    tf32: bool = False,
) -> Callable[[Kernel], Kernel]:
    """Declare a kernel's limits.

    `supports` takes the kernel's arguments and says whether it handles them. `mutates` names the
    arguments it overwrites; if it returns nothing, those are its results, in that order. `tf32`
    says that it multiplies float32 matrices in TF32 on purpose.
    """
    limits = Limits(supports, (mutates,) if isinstance(mutates, str) else tuple(mutates), tf32)

    def declare(function: Kernel) -> Kernel:
        function.kernel_limits = limits  # type: ignore[attr-defined]
        return function

    return declare


def limits_of(function: Callable[..., Any]) -> Limits:
    forward = getattr(function, "forward", None)
    return getattr(function, "kernel_limits", None) or getattr(forward, "kernel_limits", Limits())
