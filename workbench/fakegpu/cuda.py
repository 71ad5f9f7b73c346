"""`torch.cuda` for a chip that is not there, with a Triton driver that emulates it."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace

import torch

from workbench.core.chips import Chip
from workbench.fakegpu.accelerator import DEVICE_CALLS, FakeAccelerator, answering
from workbench.fakegpu.context import Context
from workbench.fakegpu.triton.driver import Driver

_NOT_EMULATED = (torch.cuda.Stream, torch.cuda.Event, torch.cuda.CUDAGraph)


class FakeCuda(FakeAccelerator):
    def __init__(self, context: Context, chip: Chip, still_working: Callable[[], None]) -> None:
        super().__init__(context, "cuda")
        self.driver = Driver(context, chip, still_working)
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
            (owner, name, context.errors.keeping(getattr(owner, name), is_probed=True))
            for owner, name in lacking
        ]
        if chip.family == "rocm":
            self.patches.append((torch.version, "hip", torch.version.hip or "7.0.0"))
