"""Turns a target into a device, inside the worker."""

import contextlib
from collections.abc import Callable
from importlib.util import find_spec
from subprocess import CalledProcessError

import torch

from workbench.core.errors import UsageError
from workbench.core.targets import Target, fake_names, unknown_target
from workbench.devices import triton_package
from workbench.devices.device import Device


def best_real_target() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return "cpu"
    return "rocm" if torch.version.hip else accelerator.type


def _open_real(target: Target, still_working: Callable[[], None]) -> Device:
    family, _, index = target.name.partition(":")
    fake = f"fake:{family}"
    if family not in ("cpu", best_real_target()):
        if fake in fake_names():
            raise UsageError(
                f"this machine has no {family} device that torch can use; "
                f"to check without one, use the target {fake!r}"
            )
        try:
            torch.device(family)
        except RuntimeError:
            raise unknown_target(target.name) from None
        raise UsageError(f"this machine has no {family} device; workbench.FakeDevice can fake one")
    if index and not index.isdigit():
        raise unknown_target(target.name)
    if family == "cpu":
        return Device(target, torch.device("cpu"))
    if int(index or 0) >= (count := torch.accelerator.device_count()):
        raise UsageError(f"there is no {target.name}; this machine has {count} {family} devices")
    torch_device = torch.device("cuda" if family == "rocm" else family, int(index or 0))
    if torch_device.type == "cuda":
        torch.accelerator.set_device_index(torch_device.index)
    if torch_device.type == "cuda" and find_spec("triton"):
        from workbench.devices.audit import AuditedGpu

        # With no C compiler Triton cannot start, but other kernels can still be checked.
        with contextlib.suppress(RuntimeError, CalledProcessError):
            return AuditedGpu(target, torch_device, still_working)
    return Device(target, torch_device)


def open_device(target: Target, still_working: Callable[[], None]) -> Device:
    if target.chip:
        if not find_spec("triton"):
            raise UsageError(f"{target.name} needs Triton: {triton_package.fix()}")
        from workbench.devices.fake_gpu import FakeGpu

        return FakeGpu(target, target.chip, still_working)
    if target.declaration:
        from workbench.devices.fake import VendorDevice

        return VendorDevice(target, target.declaration)
    if target.name == "meta":
        from workbench.devices.meta import MetaDevice

        return MetaDevice(target)
    return _open_real(target, still_working)


def select(device: Device) -> None:
    """In a process that will run kernels. Some devices can be held by only one at a time."""
    if device.torch_device.type not in ("cpu", "meta"):
        torch.accelerator.set_device_index(device.torch_device.index)
