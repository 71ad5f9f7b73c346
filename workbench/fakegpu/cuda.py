"""The targets `fake:cuda` and `fake:rocm`."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch

from workbench.devices.chips import Chip
from workbench.devices.device import Debugging
from workbench.devices.fake import DEVICE_CALLS, FakeAccelerator, answering
from workbench.devices.gpu.driver import Driver, refuse_if_out_of_resources
from workbench.devices.targets import Target

_NOT_EMULATED = (torch.cuda.Stream, torch.cuda.Event, torch.cuda.CUDAGraph)


class FakeGpu(FakeAccelerator):
    def __init__(self, target: Target, chip: Chip, still_working: Callable[[], None]) -> None:
        super().__init__(target, "cuda")
        self.chip = chip
        self._driver = Driver(self, chip, still_working)
        properties = SimpleNamespace(
            name=chip.product,
            gcnArchName=chip.name,
            major=chip.capability[0],
            minor=chip.capability[1],
            multi_processor_count=chip.multiprocessors,
            total_memory=chip.memory_gib * 2**30,
            warp_size=chip.warp_size,
            shared_memory_per_block_optin=chip.shared_bytes,
            max_threads_per_multi_processor=2048,
        )
        answers = DEVICE_CALLS | {
            "device": contextlib.nullcontext(),
            "get_device_name": chip.product,
            "get_device_capability": chip.capability,
            "get_device_properties": properties,
            "is_current_stream_capturing": False,
            "current_stream": SimpleNamespace(cuda_stream=0, synchronize=answering(None)),
        }
        self.patches += [(torch.cuda, call, answering(answer)) for call, answer in answers.items()]
        # These raise by themselves, for want of a GPU.
        lacking = [(torch.cuda, "_lazy_init"), *((kind, "__new__") for kind in _NOT_EMULATED)]
        self.patches += [
            (owner, name, self.errors.keeping(getattr(owner, name), is_probed=True))
            for owner, name in lacking
        ]
        if chip.family == "rocm":
            self.patches.append((torch.version, "hip", torch.version.hip or "7.0.0"))

    def describe(self) -> str:
        return f"a fake {self.chip.product} ({self.chip.name}), emulated on the CPU"

    def start_job(self, exhaustive: bool = False, debugging: Debugging | None = None) -> None:
        super().start_job(exhaustive, debugging)
        self._driver.forget_kernels()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
        except Exception as error:
            refuse_if_out_of_resources(error)
            raise
        finally:
            self._driver.forget_unfit()

    @contextlib.contextmanager
    def auditing(self) -> Iterator[None]:
        seen, before = self.observations, self._driver.launches.copy()
        yield
        launched = self._driver.launches - before
        seen.calls += 1
        seen.launching_calls += bool(launched)
        seen.launches = dict(launched + Counter(seen.launches))

    def explain(self, error: Exception) -> None:
        refuse_if_out_of_resources(error)
        super().explain(error)

    def for_reference(self) -> contextlib.AbstractContextManager[object]:
        return self._faking()
