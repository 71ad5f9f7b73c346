"""The implementations that we ship. A kernel that cannot be imported or built costs only itself.

A backend's module in an op's folder defines `<op>`, and may define `prefers_<op>`, which says for
which calls it beats torch. On the CPU it may also define `try_<op>`, its fast path.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C import _DisableAutocast

from layerops.cpu.forks import load_lock
from layerops.dispatch import scope
from layerops.dispatch.implementation import DTYPES, Args, Implementation
from layerops.dispatch.tuning_tables import tuning_table
from layerops.logs import summary, warn_once
from layerops.memory import seems_readable
from layerops.spec import FLOATS, Spec

# By the name of its package, each backend's device, and its module in an op's folder.
BACKENDS = {"numba": ("cpu", "cpu"), "triton": ("cuda", "gpu")}
_DTYPES = {each for each in DTYPES if each in FLOATS or not each.is_floating_point}


class BuiltIn(Implementation):
    def run(self, args: Args) -> Any:
        function = tuning_table(self.op, self.name).applied(self.function)
        with _DisableAutocast():  # Or a result's dtype would depend on which implementation ran.
            result = function(*args)
        scope.count(self.op, self.name)
        return result


def _variant(args: Args) -> tuple[Any, ...]:
    return args[0].device, *(arg.dtype for arg in args if isinstance(arg, Tensor))


class BackendKernel(BuiltIn):
    """Its module is imported on first use."""

    def __init__(self, spec: Spec, package: str, name: str) -> None:
        self.op, self.name, self.dtypes, self.load_error = spec.name, name, _DTYPES, ""
        self.device, module = BACKENDS[name]
        self._validate, self._module_name = spec.validate, f"{package}.{module}"
        self._unbuildable: set[tuple[Any, ...]] = set()
        # Before Python 3.12 a `cached_property` holds a lock, which a forked child might never get.
        self.module = cache(self._import)
        # What the module defines under a name, if anything.
        self.export: Callable[[str], Any] = cache(lambda name: getattr(self.module(), name, None))

    def _import(self) -> ModuleType | None:
        if not find_spec(self.name):
            self.load_error = f"{self.name} is not installed; `workbench doctor` gives the command"
            return None
        try:
            with load_lock:
                return import_module(self._module_name) if find_spec(self._module_name) else None
        except Exception as error:
            self.load_error = f"{self} does not load ({summary(error)})"
            warn_once(f"{self.load_error}, so the reference runs")
            return None

    def __str__(self) -> str:
        return f"the {self.name} kernel of {self.op}"

    @property
    def function(self) -> Any:
        return self.export(self.op)

    @property
    def prefers(self) -> Callable[..., bool] | None:  # type: ignore[override]
        return self.export(f"prefers_{self.op}")

    def unsupported_reason(self, args: Args) -> str | None:
        if reason := super().unsupported_reason(args):
            return reason
        return None if self.export(self.op) else f"there is no {self.name} kernel"

    def _is_unbuildable(self, args: Args) -> bool:
        return bool(self._unbuildable) and _variant(args) in self._unbuildable

    def is_preferred(self, args: Args) -> bool:
        return super().is_preferred(args) and not self._is_unbuildable(args)

    def recover(self, error: Exception, args: Args, fallback: Callable[[], Any]) -> Any:
        """Only from an error in building it, which holds for these dtypes on this device."""
        if "is_from_building" not in vars(error):
            raise error
        self._unbuildable.add(_variant(args))
        what = f"{self} cannot be built for {args[0].device}"
        warn_once(f"{what} ({summary(error)}), so torch runs the op")
        return fallback()

    def fast_path(self) -> Callable[..., Any] | None:
        if self.device == "cpu":  # A bad pointer would crash it, so it checks in compiled code.
            return self.export(f"try_{self.op}")
        if not self.function:
            return None
        validate, prefers = self._validate, self.prefers
        tuned = tuning_table(self.op, self.name).applied(self.function)

        def attempt(*args: Any) -> Any:
            for arg in args:
                if isinstance(arg, Tensor) and (
                    arg.dtype is torch.float64 or not seems_readable(arg)
                ):
                    return None
            validate(*args)
            if (prefers and not prefers(*args)) or self._is_unbuildable(args):
                return None
            try:
                return tuned(*args)
            except Exception as error:
                return self.recover(error, args, lambda: None)

        return attempt
