"""One op, and the list of its implementations."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from layerops.dispatch import library, scope
from layerops.dispatch.backends import BACKENDS, BackendKernel, BuiltIn
from layerops.dispatch.implementation import (
    Args,
    Implementation,
    Unsupported,
    UserKernel,
    dispatch,
    select,
)
from layerops.dispatch.inductor import compiled
from layerops.dispatch.promoted_kernels import PromotedKernel, load_promoted
from layerops.memory import is_readable, materialized, require_storage
from layerops.spec import Spec


def _are_readable(args: Args) -> bool:
    for arg in args:  # noqa: SIM110  # A generator would add a twentieth to a short call.
        if isinstance(arg, Tensor) and not is_readable(arg):
            return False
    return True


class Op:
    def __init__(self, spec: Spec, package: str) -> None:
        self.spec, self.name = spec, spec.name
        self.signature = inspect.signature(spec.reference)
        self.traceable = library.register(spec, self.run)
        self.kernels = {name: BackendKernel(spec, package, name) for name in BACKENDS}
        self._reference = BuiltIn(self.name, "reference", spec.reference)
        aten = BuiltIn(self.name, "aten", spec.aten, prefers=self._prefers_aten)
        self._built_in: tuple[Implementation, ...] = (
            *self.kernels.values(),
            *([aten] if spec.aten else []),
            self._reference,
            BuiltIn(self.name, "compiled", compiled(spec)),
        )
        self.by_name = {each.name: each for each in self._built_in}
        make = partial(PromotedKernel, names=[*self.signature.parameters], nested=self._default)
        self.promoted = cache(partial(load_promoted, self.name, make))
        # By the device itself, since reading its type takes half a microsecond.
        self.for_device = cache(lambda device: self.implementations(device.type))

    def implementations(self, device: str) -> tuple[Implementation, ...]:
        every = (*self.promoted(), *self._built_in)
        return tuple(each for each in every if each.device in (device, None))

    @property
    def names(self) -> tuple[str, ...]:
        known = ("reference", "compiled", *self.kernels)
        return tuple(name for name in known if self.by_name[name].function)

    def require(self, name: str) -> None:
        if name in self.by_name and self.by_name[name].function:
            return
        if name in self.kernels and self.kernels[name].load_error:
            raise ValueError(self.kernels[name].load_error)
        raise ValueError(
            f"{self.name} has no implementation {name!r}; it has {', '.join(self.names)}"
        )

    def fast_path(self, device: str) -> Callable[..., Any] | None:
        """What `run` comes to for plain arguments. A promoted kernel has no such path."""
        return self.implementations(device)[0].fast_path()

    def run(self, *args: Any) -> Any:
        """Run the chosen implementation on plain tensors, outside autograd."""
        self.spec.validate(*args)
        choice = scope.current.get().choices.get(self.name)
        implementations = self.for_device(args[0].device)
        if not _are_readable(args):
            self._require_storage(args)
            args = tuple(materialized(arg) if isinstance(arg, Tensor) else arg for arg in args)
            if not _are_readable(args):
                if isinstance(choice, str) and choice != "reference":
                    raise Unsupported(f"{self.name}: {choice} takes no sparse or wrapped tensor")
                implementations = (self._reference,)
        if isinstance(choice, str):
            return select(self._built_in, args, choice).run(args)
        if choice is not None:
            implementations = (UserKernel(self.name, choice, self._default), *implementations)
        return dispatch(implementations, args)

    def run_reference(self, *args: Any) -> Any:
        self.spec.validate(*args)
        self._require_storage(args)
        return self._reference.run(args)

    def _require_storage(self, args: Args) -> None:
        for name, arg in zip(self.signature.parameters, args):
            if isinstance(arg, Tensor):
                require_storage(name, arg)

    def _default(self, args: Args) -> str:
        return select(self._built_in, args).name

    def _prefers_aten(self, *args: Any) -> bool:
        """Only where a kernel has a `prefers_<op>` is `aten` known to take every input."""
        for kernel in self.kernels.values():
            if not kernel.unsupported_reason(args):
                return kernel.prefers is not None
        return False
