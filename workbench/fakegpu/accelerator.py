"""What every fake accelerator shares. Its patches are made in the worker, and nowhere else."""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import _get_current_function_mode_stack

from workbench.core.errors import CouldNotRun
from workbench.fakegpu.context import Context
from workbench.fakegpu.device_mode import FakeDeviceMode, is_on_host, on_host

Patch = tuple[Any, str, Any]


@contextlib.contextmanager
def patched(patches: list[Patch]) -> Iterator[None]:
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in patches]
    try:
        for owner, name, value in patches:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in originals:
            setattr(owner, name, value)


def answering(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


# What `torch.cuda`, `torch.hpu` and their like answer, for one device that is always in step.
DEVICE_CALLS = {
    "is_available": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "current_device": 0,
    "set_device": None,
    "synchronize": None,
    "empty_cache": None,
    "manual_seed_all": None,
    "_is_in_bad_fork": False,
}


def _is_torchs_own() -> bool:
    """Whether this is part of importing one of torch's modules, which a candidate may set off."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    importing = (f.f_globals.get("__name__", "") for f in frames if f.f_code.co_name == "<module>")
    return next(importing, "").startswith("torch.")


class FakeAccelerator:
    def __init__(self, context: Context, kind: str) -> None:
        self.context = context
        self._mode = FakeDeviceMode(kind, self.admit, self.context.errors)
        self._is_running = False
        from_numpy, autocast = torch.from_numpy, torch.autocast.__enter__

        def enter_autocast(context: Any) -> Any:
            if context.device == kind and context._enabled:
                self.cannot_emulate("autocast")
            return autocast(context)

        def refuse_compile(function: Any = None, **options: Any) -> Any:
            if function is None:
                return refuse_compile
            return wraps(function, updated=())(
                lambda *_, **__: self.cannot_emulate("torch.compile")
            )

        self.patches: list[Patch] = [
            (torch, "from_numpy", lambda array: on_host(from_numpy(array))),
            (torch, "compile", refuse_compile),
            (torch.autocast, "__enter__", enter_autocast),
            (torch.accelerator, "current_accelerator", answering(torch.device(kind))),
            (torch.accelerator, "is_available", answering(True)),
            (torch.accelerator, "synchronize", answering(None)),
            (BackwardCFunction, "apply", self._placed(BackwardCFunction.apply)),
        ]
        self._adopt_custom_ops()

    @property
    def kind(self) -> str:
        return self._mode.device.type

    def cannot_emulate(self, what: str) -> NoReturn:
        reason = f"{self.context.name} cannot emulate {what}; it needs the real device"
        self.context.errors.throw(CouldNotRun(reason))

    def admit(self, dtype: torch.dtype, is_sent: bool) -> None:
        """Raises if the device cannot hold this dtype."""

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and not is_on_host(tensor)

    def _placed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """torch leaves our mode while it runs an op, and so in the Python that the op calls."""

        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            is_due = self._is_running and self._mode not in _get_current_function_mode_stack()
            with self._mode if is_due else contextlib.nullcontext():
                return function(*args, **kwargs)

        return run

    def _adopt_custom_ops(self) -> None:
        """A `torch.library` kernel for this device is registered for the CPU, where tensors are."""
        register, placed = torch.library.Library.impl, self._placed
        ours = ("CUDA", "HPU", "PrivateUse1")

        @wraps(register)
        def impl(
            library: Any, name: Any, kernel: Any, dispatch_key: str = "", **options: Any
        ) -> Any:
            key = dispatch_key or library.dispatch_key
            if library.ns not in ("aten", "prims") and key in (
                *ours,
                "",
                "CompositeExplicitAutograd",
            ):
                kernel = placed(kernel)
                # Not torch's own or a model library's, which have a CPU kernel too.
                if key in ours and self._is_running and not _is_torchs_own():
                    dispatch_key, options = "CPU", options | {"allow_override": True}
            return register(library, name, kernel, dispatch_key, **options)

        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        torch.library.Library.impl = impl  # type: ignore[method-assign, assignment]

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        self._is_running = True
        try:
            with patched(self.patches), self._mode:
                yield
        finally:
            self._is_running = False
