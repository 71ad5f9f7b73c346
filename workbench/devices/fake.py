"""Fake accelerators, as a job sees them."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from workbench.core.declarations import FakeDevice
from workbench.core.errors import CouldNotRun
from workbench.core.targets import Target
from workbench.core.tracebacks import describe
from workbench.devices.device import NEEDS_GPU, Device
from workbench.fakegpu.accelerator import FakeAccelerator
from workbench.fakegpu.vendor import FakeVendor


class EmulatedDevice(Device):
    fake: FakeAccelerator

    @property
    def kind(self) -> str:
        return self.fake.kind

    def holds(self, tensor: Tensor) -> bool:
        return self.fake.holds(tensor)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), self.fake.faking():
            yield

    def refuse_if_at_fault(self, error: Exception) -> None:
        if NEEDS_GPU.search(str(error)):
            raise CouldNotRun(f"{self.target.name} cannot emulate what it calls: {describe(error)}")
        super().refuse_if_at_fault(error)


class VendorDevice(EmulatedDevice):
    fake: FakeVendor

    def __init__(self, target: Target, declaration: FakeDevice) -> None:
        super().__init__(target, torch.device("cpu"))
        self.fake = FakeVendor(self.context, declaration)

    def describe(self) -> str:
        return f"a fake {self.kind} device: the CPU's arithmetic, with this device's dtypes"

    def lacks(self, dtype: torch.dtype) -> bool:
        return self.fake.lacks(dtype)

    def for_reference(self) -> contextlib.AbstractContextManager[object]:
        return self.fake.with_its_module()
