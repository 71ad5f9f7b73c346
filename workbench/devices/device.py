"""A device as a job sees it. This base class is a real one; fake ones extend it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version

import torch
from torch import Tensor

from layerops.dispatch.hardware import hardware_name
from workbench.core.chips import CompiledKernel
from workbench.core.errors import CouldNotRun
from workbench.core.reports.base import counted
from workbench.core.reports.check import Observations
from workbench.core.targets import Target
from workbench.core.tracebacks import describe, headline
from workbench.fakegpu.context import Context, Debugging
from workbench.fakegpu.raised_errors import RaisedErrors

NEEDS_GPU = re.compile(
    "0 active drivers|not compiled with CUDA|no NVIDIA driver|No (CUDA|HIP) GPUs"
    "|accessed from Triton|not linked with support|without ATen_cuda"
    "|dummy base class|torch.cuda.\\w+ requires CUDA"
    # From a build of torch for a GPU.
    "|driver version is insufficient|no (CUDA|ROCm)-capable device|expected stream to be a torch"
)


@dataclass(eq=False)
class Device:
    target: Target
    torch_device: torch.device  # Where tensors really live.
    observations: Observations = field(default_factory=Observations)

    has_values = True

    def __post_init__(self) -> None:
        self.errors = RaisedErrors(self.explain)
        self.context = Context(self.target.name, self.errors, listener=self)

    def note(self, text: str) -> None:
        self.observations.note(text)

    def on_compiled(self, kernel: CompiledKernel) -> None:
        self.observations.kernels.append(kernel)

    def on_programs(self, count: int) -> None:
        self.observations.programs += count

    def on_mocked_call(self, name: str) -> None:
        calls = self.observations.mocked_calls
        calls[name] = calls.get(name, 0) + 1

    def describe(self) -> str:
        threads = f", {counted(torch.get_num_threads(), 'thread')}"
        return hardware_name(self.torch_device) + threads * (self.torch_device.type == "cpu")

    @property
    def kind(self) -> str:
        """The device type that the candidate sees."""
        return self.torch_device.type

    def start_job(self, exhaustive: bool = False, debugging: Debugging | None = None) -> None:
        self.observations = Observations()
        self.context.exhaustive, self.context.debugging = exhaustive, debugging
        self.context.config, self.context.config_count = 0, 1

    def lacks(self, dtype: torch.dtype) -> bool:
        return False

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.torch_device.type

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds all of the candidate's code."""
        with self.errors.enforced():
            yield
        self.synchronize()

    def auditing(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds a call whose kernels are to be watched for what their results do not show."""
        return contextlib.nullcontext()

    def release_memory(self) -> None:
        """torch would keep what it has once allocated from the user's own process."""
        if self.torch_device.type == "cuda":
            with contextlib.suppress(RuntimeError):  # After an illegal access.
                torch.cuda.empty_cache()

    @property
    def reference_device(self) -> torch.device:
        """Where the fp64 reference runs. Few accelerators have float64."""
        return (
            self.torch_device if self.torch_device.type in ("cuda", "meta") else torch.device("cpu")
        )

    def for_reference(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds a user's reference."""
        return contextlib.nullcontext()

    def explain(self, error: Exception) -> None:
        """Raises what an error of the device's own means for the verdict, if that is known."""
        self.refuse_if_at_fault(error)

    def refuse_if_at_fault(self, error: Exception) -> None:
        """An error that comes from this machine or target says nothing about the candidate."""
        if isinstance(error, ImportError):
            raise CouldNotRun(f"it needs a package that is missing here: {describe(error)}")
        if self.torch_device.type != "cuda" and NEEDS_GPU.search(str(error)):
            raise CouldNotRun(
                f"it needs a GPU, and the target is {self.target.name}; "
                f"use the target 'cuda', or 'fake:cuda' without one ({headline(error)})"
            )

    def synchronize(self) -> None:
        if self.torch_device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(self.torch_device)

    def is_healthy(self) -> bool:
        """After an illegal access, a GPU refuses all work until its process ends."""
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return True


def _installed_versions() -> Iterator[tuple[str, str]]:
    for package in ("kernel-workbench", "torch", "numba", "triton"):
        with contextlib.suppress(PackageNotFoundError):
            yield package, version(package)


VERSIONS = dict(_installed_versions())
