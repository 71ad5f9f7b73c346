"""The targets `fake:cuda` and `fake:rocm`."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

import torch

from workbench.core.chips import Chip
from workbench.core.targets import Target
from workbench.devices.fake import EmulatedDevice
from workbench.fakegpu.context import Debugging
from workbench.fakegpu.cuda import FakeCuda
from workbench.fakegpu.triton.driver import refuse_if_out_of_resources


class FakeGpu(EmulatedDevice):
    fake: FakeCuda

    def __init__(self, target: Target, chip: Chip, still_working: Callable[[], None]) -> None:
        super().__init__(target, torch.device("cpu"))
        self.chip = chip
        self.fake = FakeCuda(self.context, chip, still_working)

    def describe(self) -> str:
        return f"a fake {self.chip.product} ({self.chip.name}), emulated on the CPU"

    def start_job(self, exhaustive: bool = False, debugging: Debugging | None = None) -> None:
        super().start_job(exhaustive, debugging)
        self.fake.driver.forget_kernels()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
        except Exception as error:
            refuse_if_out_of_resources(error)
            raise
        finally:
            self.fake.driver.forget_unfit()

    @contextlib.contextmanager
    def auditing(self) -> Iterator[None]:
        seen, before = self.observations, self.fake.driver.launches.copy()
        yield
        launched = self.fake.driver.launches - before
        seen.calls += 1
        seen.launching_calls += bool(launched)
        seen.launches = dict(launched + Counter(seen.launches))

    def explain(self, error: Exception) -> None:
        refuse_if_out_of_resources(error)
        super().explain(error)

    def for_reference(self) -> contextlib.AbstractContextManager[object]:
        return self.fake.faking()
