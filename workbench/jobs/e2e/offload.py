"""Takes one call of a swapped layer to the device, and its result back to the model on the CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from layerops.dispatch.call_site import CallSite
from workbench.devices.device import Device
from workbench.jobs.e2e.torch_settings import OwnSettings
from workbench.workers.channel import Channel


def in_dtype(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(new) if t.dtype == old else t, values)


def dtype_of(args: tuple[Any, ...]) -> torch.dtype:
    """That of an op's results."""
    return next(arg.dtype for arg in args if isinstance(arg, Tensor) and arg.is_floating_point())


class Offload:
    def __init__(self, device: Device, channel: Channel, dtype: torch.dtype) -> None:
        self.device, self.channel = device, channel
        choices = (dtype, torch.bfloat16, torch.float16, torch.float32)
        self.dtype = next((each for each in choices if not device.lacks(each)), dtype)
        self.settings: dict[Any, OwnSettings] = {}  # What each candidate set while it loaded.
        self.is_needed = device.target.is_fake or device.torch_device.type != "cpu"
        self._is_timing = False
        self._weights: dict[Tensor, Tensor] = {}

    def downcast(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """In dtypes that the device has."""
        return tuple(
            arg.to(self.dtype) if isinstance(arg, Tensor) and self.device.lacks(arg.dtype) else arg
            for arg in args
        )

    def _sent(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            return tensor.to(self.device.torch_device)
        if tensor not in self._weights:
            self._weights[tensor] = tensor.to(self.device.torch_device)
        return self._weights[tensor]

    def run(self, site: CallSite, args: tuple[Any, ...]) -> Any:
        """The result, back on the CPU."""
        sent = tuple(self._sent(arg) if isinstance(arg, Tensor) else arg for arg in args)
        is_candidate = callable(site.choice) and not self._is_timing
        if is_candidate:
            self.channel.begin(f"running {site.op.spec.name} in {site.layer}", is_candidate=True)
        try:
            own = self.settings[id(site.choice)].applied() if is_candidate else nullcontext()
            counting = self.device.auditing() if self.device.target.is_fake else nullcontext()
            with own, self.device.running(), counting:
                result = site.run(*sent)
        except Exception as error:
            self.device.refuse_if_at_fault(error)
            if not self.device.is_healthy():
                self.channel.needs_restart = True
            raise
        if is_candidate:
            self.channel.begin("running the model")
        return tree_map_only(Tensor, Tensor.cpu, result)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """What a candidate's call needs is done once, outside the clock."""
        with ExitStack() as stack:
            for settings in self.settings.values():
                stack.enter_context(settings.applied())
            self._is_timing = True
            stack.callback(setattr, self, "_is_timing", False)
            yield

    def __call__(self, site: CallSite, *args: Any) -> Any:
        return in_dtype(self.run(site, self.downcast(args)), self.dtype, dtype_of(args))
