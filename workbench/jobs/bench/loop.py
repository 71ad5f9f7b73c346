"""A benchmark, as the worker runs it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from workbench.candidates.capture import PRODUCTION
from workbench.candidates.snapshot import Snapshot
from workbench.cases.input_factory import Inputs
from workbench.cases.layouts import CannotAllocate
from workbench.cases.outputs import Outputs
from workbench.cases.problem import OpProblem, Problem
from workbench.core.case import Case
from workbench.core.errors import CouldNotRun, Declined, KernelFault, UsageError
from workbench.core.reports.bench import Measurement, Timing
from workbench.core.reports.check import Started
from workbench.devices.device import VERSIONS, Device
from workbench.jobs.bench import peers
from workbench.jobs.bench.rounds import interleave
from workbench.jobs.bench.runner import CANDIDATE, COPY, TimedRunner
from workbench.jobs.bench.timers import Method
from workbench.jobs.check.loaded_kernel import prepare
from workbench.jobs.requests import BenchRequest
from workbench.numerics.comparison import compare
from workbench.numerics.reference_cache import Expected, ReferenceCache, Rejected, portable
from workbench.numerics.resources import use_threads_for, within_memory
from workbench.numerics.tolerance import evenly_spaced
from workbench.workers import cache
from workbench.workers.channel import Channel
from workbench.workers.remote import Remote, is_shareable, taking_turns

Process = Remote[TimedRunner]
NOT_TIMED = (Rejected, CannotAllocate, Declined)  # What leaves a case out.
_CHECKED_ROWS = 24
_MEASUREMENT_SECONDS = 0.3
_GRAPH_BELOW_SECONDS = 200e-6

# An op's peers run none of a user's code, so their process keeps what it has compiled.
_kept: list[Process] = []


class Benchmark(ABC):
    """The cases to time. A subclass has the processes in which the calls run."""

    def __init__(
        self,
        request: BenchRequest,
        device: Device,
        channel: Channel,
        problem: Problem,
        ran_on: str,
        known_peers: Collection[str],
    ) -> None:
        self.request, self.device, self.channel, self.ran_on = request, device, channel, ran_on
        if unknown := [name for name in request.peers or () if name not in known_peers]:
            raise UsageError(f"unknown peer {unknown[0]!r}; the peers are {', '.join(known_peers)}")
        dtypes = request.dtypes or (problem.dtypes[:1] if problem.is_example else problem.dtypes)
        given = problem.timed() if request.cases is None else request.cases
        self.cases = cases = problem.spelt_out(given, dtypes, device.has_values)
        if request.most_elements and not device.target.is_fake:
            self.cases = [c for c in cases if problem.size(c) <= request.most_elements] or cases[:1]

    @abstractmethod
    def measure(self, case: Case) -> Measurement: ...


def run(bench: Benchmark) -> None:
    bench.channel.emit(Started(len(bench.cases), bench.ran_on, VERSIONS))
    for case in bench.cases:
        try:
            measurement = bench.measure(case)
        except NOT_TIMED as reason:
            measurement = Measurement(case, left_out={bench.request.candidate.name: str(reason)})
        bench.channel.emit(measurement)
        bench.device.release_memory()


def time_calls(
    names: Collection[str], ask: Callable[..., Any], methods: Sequence[Method]
) -> dict[str, Timing]:
    """Times the named calls side by side, by the first method that suits them all.

    `ask(name, method, *args)` gives `method(runner, name, *args)`, of the runner that has the call.
    """
    estimates = {name: ask(name, TimedRunner.estimate) for name in names}
    for method in methods:
        # If one cannot be captured, none is: all pay for their launches.
        is_due = method != "graph" or min(estimates.values()) < _GRAPH_BELOW_SECONDS
        if is_due and all(ask(n, TimedRunner.make_sampler, estimates[n], method) for n in names):
            break
    samplers = {name: partial(ask, name, TimedRunner.sample) for name in names}
    return interleave(samplers, estimates, _MEASUREMENT_SECONDS)


@dataclass
class Staged:
    """A case's inputs, and what its outputs are held to. Of many rows, some stand for all."""

    case: Case
    inputs: Inputs
    rows: torch.Tensor | None
    expected: Expected
    references: ReferenceCache

    def send(self, process: Process) -> None:
        process.call(TimedRunner.stage, self.case, portable(self.inputs), self.rows)

    def fault_of(self, outputs: Outputs) -> str:
        return compare(self.expected.case, outputs, self.expected, self.references).detail


class Bench(Benchmark):
    """The candidate runs in one process, and its peers in others."""

    def __init__(self, request: BenchRequest, device: Device, channel: Channel) -> None:
        device.start_job()
        self.kernel = prepare(request.layer, request.candidate, device, channel, TimedRunner)
        problem, loaded = self.kernel.problem, self.kernel.loaded
        known = peers.makers(problem, "")
        super().__init__(request, device, channel, problem, loaded.ran_on, known)
        self._references = ReferenceCache(problem, device, False, loaded.tf32, cache)
        self._homes: dict[str, Process] = {}

    def first_call(self) -> float | None:
        with contextlib.suppress(*NOT_TIMED):
            for case in self.cases[:1]:
                self.kernel.runner.call(TimedRunner.stage, case, portable(self.inputs(case)), None)
                self.channel.begin("the first call", case, is_candidate=True)
                return self.kernel.runner.call(TimedRunner.first_call)
        return None

    def inputs(self, case: Case) -> Inputs:
        self.channel.begin("making the inputs", case)
        use_threads_for(self.kernel.problem.size(case))
        with within_memory():
            return self.kernel.problem.build(case)

    def staged(self, case: Case) -> Staged:
        problem, references, rows = self.kernel.problem, self._references, None
        part, part_case = (inputs := self.inputs(case)), case
        batched = [name for name, role in inputs.roles.items() if role == "activation"]
        is_rowwise = problem.has_free_rank and case.rank == 2
        if is_rowwise and (count := len(inputs.values[batched[0]])) > _CHECKED_ROWS:
            rows = evenly_spaced(count, _CHECKED_ROWS)
            part = inputs.replaced({name: inputs.values[name][rows] for name in batched})
            part_case = case.changed(**dict.fromkeys(problem.batch_dims, _CHECKED_ROWS))
        self.channel.begin("running the reference", case)
        with within_memory():
            return Staged(case, inputs, rows, references.for_inputs(part_case, part), references)

    def _cost(self, case: Case, staged: Staged | None) -> tuple[int, int]:
        problem = self.kernel.problem
        if isinstance(problem, OpProblem):
            return problem.spec.cost(getattr(torch, case.dtype).itemsize, **dict(case.settings))
        if staged and staged.rows is None:
            inputs, outputs = staged.inputs, staged.expected.outputs
        else:
            inputs = staged.inputs if staged else self.inputs(case)
            with within_memory():
                outputs = self._references.run(inputs)
        return sum(tensor.nbytes for tensor in (*inputs.tensors().values(), *outputs.values())), 0

    def _bound(self, case: Case) -> Measurement:
        size, flops = self._cost(case, None)
        if not (chip := self.device.target.chip):
            return Measurement(case, size, flops)
        rate = chip.float32_flops if case.dtype == "float32" else chip.half_flops
        return Measurement(case, size, flops, bound=max(size / chip.bytes_per_second, flops / rate))

    def try_candidate(
        self, staged: Staged, name: str = CANDIDATE, setting: tuple[tuple[str, object], ...] = ()
    ) -> tuple[str, str]:
        """Why it cannot be timed on the staged inputs, and what is wrong with its result."""
        self.channel.begin("running the candidate", staged.case, is_candidate=True)
        tried = self.kernel.runner.call(TimedRunner.add_candidate, name, setting)
        self.channel.begin("comparing the result", staged.case)
        if tried.outputs is None:
            return tried.unsupported_reason, tried.error
        return "", staged.fault_of(tried.outputs)

    def _home_of(self, peer: str) -> Process:
        """Apart from the candidate, and from promoted kernels, if the device allows that."""
        if (group := peer if peer == PRODUCTION else "") in self._homes:
            return self._homes[group]
        self.channel.begin("starting the peers")
        kernel, reference = self.kernel, self.request.layer.reference
        if not is_shareable(self.device):
            home = kernel.runner
        else:
            is_kept = not (group or reference)
            if is_kept and not (_kept and _kept[0].fork.is_running()):
                _kept[:] = [
                    Remote(TimedRunner, self.device.target, self.channel, outlives_job=True)
                ]
            home = _kept[0] if is_kept else Remote(TimedRunner, self.device.target, self.channel)
            kernel.loaded_in(home, reference or Snapshot("reference", implementation=True))
        if reference:
            home.call(TimedRunner.load_reference, reference)
        return self._homes.setdefault(group, home)

    def measure(self, case: Case) -> Measurement:
        if self.device.target.is_fake:
            return self._bound(case)
        staged, runner, name = self.staged(case), self.kernel.runner, self.kernel.snapshot.name
        size, flops = self._cost(case, staged)
        wanted = [
            peer
            for peer in peers.makers(self.kernel.problem, name)
            if self.request.peers is None or peer in self.request.peers
        ]
        homes = {CANDIDATE: runner} | {peer: self._home_of(peer) for peer in (*wanted, COPY)}
        with self.staging(staged, homes.values()):
            reason, fault = self.try_candidate(staged)
            if reason:
                return Measurement(case, size, flops, fault=fault, left_out={name: reason})
            left_out: dict[str, str] = {}
            for peer in wanted:
                self.channel.begin(f"preparing the peer {peer}", case)
                outputs, reason, _ = homes[peer].call(TimedRunner.add_peer, peer)
                if outputs is not None and (wrong := staged.fault_of(outputs)):
                    reason = f"its result is wrong: {wrong}"
                left_out |= {peer: reason} if reason else {}
                if reason or outputs is None:
                    del homes[peer]
            homes[COPY].call(TimedRunner.add_copy, size)
            timings = self.side_by_side(case, homes)
            self.channel.begin("profiling the candidate", case, is_candidate=True)
            peak, steps = runner.call(TimedRunner.profile)
            self.channel.begin("measuring the machine", case)
            with taking_turns(homes.values()) as turn_to:
                rate = turn_to(homes[COPY]).call(TimedRunner.peak_flops)
        candidate, copy = timings.pop(CANDIDATE), timings.pop(COPY)
        bound, rest = max(copy.median, flops / rate), (*timings.values(),)
        return Measurement(
            case, size, flops, candidate, rest, copy, bound, fault, left_out, peak, steps
        )

    @contextlib.contextmanager
    def staging(self, staged: Staged, processes: Iterable[Process]) -> Iterator[None]:
        for process in (distinct := dict.fromkeys(processes)):
            staged.send(process)
        yield
        for process in distinct:
            process.call(TimedRunner.unstage)

    def side_by_side(self, case: Case, homes: Mapping[str, Process]) -> dict[str, Timing]:
        """Times each named call, in the process that has it."""
        methods: list[Method] = ["between matmuls" if self.request.between_matmuls else "plain"]
        if self.device.torch_device.type == "cuda" and not self.request.between_matmuls:
            methods.insert(0, "graph")
        with taking_turns(homes.values()) as turn_to:

            def ask(name: str, method: Callable[..., Any], *args: Any) -> Any:
                is_peer = homes[name] is not self.kernel.runner
                self.channel.begin("timing a peer" if is_peer else "timing", case, not is_peer)
                try:
                    return turn_to(homes[name]).call(method, name, *args)
                except KernelFault as fault:
                    who = name if is_peer else self.kernel.snapshot.name
                    raise CouldNotRun(f"{who} failed while it was timed: {fault}") from None

            return time_calls(homes, ask, methods)
