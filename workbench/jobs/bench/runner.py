"""Times calls, in a process that holds either a candidate or its peers."""

import contextlib
import gc
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.candidates.snapshot import Snapshot
from workbench.cases.input_factory import Inputs
from workbench.cases.outputs import Outputs
from workbench.cases.problem import Function
from workbench.core.case import Case
from workbench.core.errors import Declined, KernelFault
from workbench.core.reports.bench import Step
from workbench.core.tracebacks import headline
from workbench.jobs.bench import peers, timers
from workbench.jobs.bench.clock import Call, Contention, wall_time
from workbench.jobs.bench.profiler import profile
from workbench.jobs.bench.rounds import Sample
from workbench.jobs.check.kernel_loader import implementation, load_kernel, with_parameters
from workbench.jobs.check.runner import Runner
from workbench.numerics.evaluation import evaluate

CANDIDATE, COPY = " candidate", " copy"  # No peer's name starts with a space.


class Tried(NamedTuple):
    """A call's outputs, or why it cannot be timed."""

    outputs: Outputs | None = None
    unsupported_reason: str = ""
    error: str = ""


class TimedRunner(Runner):
    shares_cores = False  # With processes of the same call, so that a wait for one is no noise.

    def load_reference(self, snapshot: Snapshot) -> None:
        """A user's own, which is the peer `eager`."""
        self.problem.reference = load_kernel(None, snapshot, self.device, self.channel, False)

    def stage(self, case: Case, inputs: Inputs, rows: Tensor | None) -> None:
        """Sets the inputs that are timed. Of the outputs, only these rows are sent back."""
        self._case, self._rows = case, rows
        self._calls: dict[str, Call] = {}
        self._samplers: dict[str, timers.Sampler] = {}
        if case.layout != "contiguous":
            self._inputs = self.place(case, inputs).inputs
        else:  # Copied even on the CPU, so that they are aligned as torch aligns them.
            moved = {
                n: t.to(self.device.torch_device, copy=True) for n, t in inputs.tensors().items()
            }
            self._inputs = inputs.replaced(self.objects | moved)

    def unstage(self) -> None:
        self._inputs, self._calls, self._samplers = Inputs({}), {}, {}
        self.device.release_memory()

    def _own_inputs(self, writes: tuple[str, ...]) -> Inputs:
        written = (*writes, *self.problem.reference_writes)
        return self._inputs.replaced({name: self._inputs.values[name].clone() for name in written})

    def _call_of(self, function: Function, writes: tuple[str, ...] = ()) -> Call:
        values = self._own_inputs(writes).values
        args, kwargs = self.problem.arguments(values)
        return partial(self.problem.bound(function, values), *args, **kwargs)

    def _add(self, name: str, call: Call, outputs: Outputs) -> Tried:
        self._calls[name], rows = call, self._rows
        return Tried({name: out if rows is None else out[rows] for name, out in outputs.items()})

    def first_call(self) -> float | None:
        with contextlib.suppress(KernelFault), self.running_candidate(), torch.no_grad():
            return wall_time(self._call_of(self.function, self.writes), self.device)
        return None  # The check says what is wrong.

    def add_candidate(self, name: str, setting: tuple[tuple[str, Any], ...] = ()) -> Tried:
        function = self.function
        if setting and self.snapshot.implementation:
            function = implementation(self.problem, self.snapshot.name, is_direct=True)
        function = with_parameters(function, setting)
        try:
            with self.device.running():
                outputs = self.evaluate(function, self._own_inputs(self.writes))
            return self._add(name, self._call_of(function, self.writes), outputs)
        except Declined as reason:
            return Tried(unsupported_reason=str(reason))
        except (Exception, SystemExit, KernelFault) as error:
            return Tried(unsupported_reason="it raises", error=headline(error))

    def add_peer(self, name: str) -> Tried:
        """With neither outputs nor a reason if it has no such op."""
        try:
            if not (function := peers.makers(self.problem, "")[name](self._case, self._inputs)):
                return Tried()
            outputs = evaluate(self.problem, function, self._own_inputs(()))
            return self._add(name, self._call_of(function), outputs)
        except Exception as error:
            return Tried(
                unsupported_reason=str(error) if type(error) is LookupError else headline(error)
            )

    def add_copy(self, size: int) -> None:
        source = torch.ones(max(1, size // 8), dtype=torch.float32, device=self.device.torch_device)
        self._calls[COPY] = partial(torch.empty_like(source).copy_, source)

    def estimate(self, name: str) -> float:
        with self.running_candidate(), torch.no_grad():
            return min(wall_time(self._calls[name], self.device) for _ in range(2))

    def make_sampler(self, name: str, estimate: float, method: timers.Method) -> bool:
        """False if the call cannot be captured in a graph."""
        with self.running_candidate(), torch.no_grad():
            found = timers.sampler(self._calls[name], self.device, estimate, method)
        if found:
            self._samplers[name] = found
        return found is not None

    def sample(self, name: str) -> Sample:
        needs_cores = self.device.torch_device.type == "cpu" and not self.shares_cores
        gc.disable()
        try:
            with self.running_candidate(), torch.no_grad():
                contention = Contention()
                return Sample(self._samplers[name](), needs_cores and contention.has_disturbed())
        finally:
            gc.enable()

    def profile(self) -> tuple[int, tuple[Step, ...]]:
        with self.device.running(), torch.no_grad():
            return profile(self._calls[CANDIDATE], self.device)

    def peak_flops(self) -> float:
        return timers.peak_flops(getattr(torch, self._case.dtype), self.device)
