"""A benchmark, as the worker runs it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from workbench.candidates.capture import PRODUCTION
from workbench.candidates.snapshot import Snapshot
from workbench.cases.input_factory import Inputs
from workbench.cases.layouts import CannotAllocate
from workbench.cases.outputs import Outputs
from workbench.cases.problem import OpProblem
from workbench.core.case import Case
from workbench.core.errors import UsageError
from workbench.core.reports.bench import Measurement, Timing
from workbench.core.reports.check import Started
from workbench.devices.device import VERSIONS, Device
from workbench.jobs.bench import peers
from workbench.jobs.bench.rounds import Sample, interleave
from workbench.jobs.bench.runner import CANDIDATE, COPY, TimedRunner
from workbench.jobs.bench.timers import Method
from workbench.jobs.check.loaded_kernel import LoadedKernel, prepare
from workbench.jobs.check.runner import CaseAborted
from workbench.jobs.requests import BenchRequest
from workbench.numerics.comparison import compare, mismatch
from workbench.numerics.reference_cache import Expected, ReferenceCache, Rejected, portable
from workbench.numerics.resources import use_threads_for, within_memory
from workbench.workers import cache
from workbench.workers.channel import Channel
from workbench.workers.remote import Remote, is_shareable, taking_turns

Process = Remote[TimedRunner]
NOT_TIMED = (Rejected, CannotAllocate, CaseAborted)  # What leaves a case out.
_JUDGED_ROWS = 24
_CELL_SECONDS = 0.3
_GRAPH_BELOW_SECONDS = 200e-6

# An op's peers run none of a user's code, so their process keeps what it has compiled.
_kept: list[Process] = []


def run(request: BenchRequest, device: Device, channel: Channel) -> None:
    bench = Bench.of(request, device, channel)
    channel.emit(Started(len(bench.cases), bench.kernel.loaded.ran_on, VERSIONS))
    for case in bench.cases:
        try:
            channel.emit(bench.bound(case) if device.target.is_fake else bench.measure(case))
        except NOT_TIMED as reason:
            channel.emit(Measurement(case, left_out={request.candidate.name: str(reason)}))
        device.release_memory()


def first_call(request: BenchRequest, device: Device, channel: Channel) -> float | None:
    bench = Bench.of(request, device, channel)
    with contextlib.suppress(*NOT_TIMED):
        for case in bench.cases[:1]:
            bench.kernel.runner.call(TimedRunner.stage, case, portable(bench.inputs(case)), None)
            channel.begin("the first call", case, is_candidate=True)
            return bench.kernel.runner.call(TimedRunner.first_call)
    return None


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
        case, expected = self.expected.case, self.expected
        seek = partial(self.references.try_alternative_references, expected)
        return (mismatch(case, outputs, expected) or compare(case, outputs, expected, seek)).detail


@dataclass
class Bench:
    request: BenchRequest
    device: Device
    channel: Channel
    kernel: LoadedKernel[TimedRunner]
    cases: list[Case]
    _homes: dict[str, Process] = field(default_factory=dict)

    @classmethod
    def of(cls, request: BenchRequest, device: Device, channel: Channel) -> "Bench":
        device.start_job()
        kernel = prepare(request.layer, request.candidate, device, channel, TimedRunner)
        problem = kernel.problem
        dtypes = request.dtypes or (problem.dtypes[:1] if problem.is_example else problem.dtypes)
        cases = problem.timed() if request.cases is None else request.cases
        known = peers.makers(problem, "")
        if unknown := [name for name in request.peers or () if name not in known]:
            raise UsageError(f"unknown peer {unknown[0]!r}; the peers are {', '.join(known)}")
        cases = problem.spelt_out(cases, dtypes, device.has_values)
        if request.most_elements and not device.target.is_fake:
            cases = [c for c in cases if problem.size(c) <= request.most_elements] or cases[:1]
        return cls(request, device, channel, kernel, cases)

    @property
    def _expectations(self) -> ReferenceCache:
        return ReferenceCache(
            self.kernel.problem, self.device, False, self.kernel.loaded.tf32, cache
        )

    def inputs(self, case: Case) -> Inputs:
        self.channel.begin("making the inputs", case)
        use_threads_for(self.kernel.problem.size(case))
        with within_memory():
            return self.kernel.problem.build(case)

    def staged(self, case: Case) -> Staged:
        problem, references, rows = self.kernel.problem, self._expectations, None
        part, part_case = (inputs := self.inputs(case)), case
        batched = [name for name, role in inputs.roles.items() if role == "activation"]
        is_rowwise = problem.has_free_rank and case.rank == 2
        if is_rowwise and (count := len(inputs.values[batched[0]])) > _JUDGED_ROWS:
            rows = torch.linspace(0, count - 1, _JUDGED_ROWS).long()
            part = inputs.replaced({name: inputs.values[name][rows] for name in batched})
            part_case = case.changed(**dict.fromkeys(problem.batch_dims, _JUDGED_ROWS))
        self.channel.begin("running the reference", case)
        with within_memory():
            return Staged(case, inputs, rows, references.for_inputs(part_case, part), references)

    def _cost(self, case: Case, staged: Staged | None) -> tuple[int, int]:
        problem = self.kernel.problem
        if isinstance(problem, OpProblem):
            return problem.spec.cost(getattr(torch, case.dtype).itemsize, **dict(case.settings))
        inputs = staged.inputs if staged else self.inputs(case)
        with within_memory():
            moved = [*inputs.tensors().values(), *self._expectations.run(inputs).values()]
        return sum(tensor.nbytes for tensor in moved), 0

    def bound(self, case: Case) -> Measurement:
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
        self.channel.begin("judging the result", staged.case)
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
        staged, runner, name = self.staged(case), self.kernel.runner, self.kernel.snapshot.name
        size, flops = self._cost(case, staged)
        wanted = [
            peer
            for peer in peers.makers(self.kernel.problem, name)
            if self.request.peers is None or peer in self.request.peers
        ]
        homes = {CANDIDATE: runner} | {peer: self._home_of(peer) for peer in (*wanted, COPY)}
        with self.staging(staged, homes.values()):
            unsupported_reason, fault = self.try_candidate(staged)
            if unsupported_reason:
                return Measurement(
                    case, size, flops, fault=fault, left_out={name: unsupported_reason}
                )
            left_out: dict[str, str] = {}
            for peer in wanted:
                self.channel.begin(f"preparing the peer {peer}", case)
                outputs, unsupported_reason, _ = homes[peer].call(TimedRunner.add_peer, peer)
                if outputs is not None and (wrong := staged.fault_of(outputs)):
                    unsupported_reason = f"its result is wrong: {wrong}"
                left_out |= {peer: unsupported_reason} if unsupported_reason else {}
                if unsupported_reason or outputs is None:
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
        with taking_turns(homes.values()) as turn_to:

            def home(name: str) -> Process:
                is_candidate = homes[name] is self.kernel.runner
                self.channel.begin(
                    "timing" if is_candidate else "timing a peer", case, is_candidate
                )
                return turn_to(homes[name])

            def make_samplers(method: Method) -> bool:
                return all(
                    home(name).call(TimedRunner.make_sampler, name, estimate, method)
                    for name, estimate in estimates.items()
                )

            def sample(name: str) -> Sample:
                return home(name).call(TimedRunner.sample, name)

            estimates = {name: home(name).call(TimedRunner.estimate, name) for name in homes}
            is_short = min(estimates.values()) < _GRAPH_BELOW_SECONDS
            if self.request.between_matmuls:
                make_samplers("between matmuls")
            # If one cannot be captured, none is: all pay for their launches.
            elif not (
                self.device.torch_device.type == "cuda" and is_short and make_samplers("graph")
            ):
                make_samplers("plain")
            return interleave({n: partial(sample, n) for n in homes}, estimates, _CELL_SECONDS)
