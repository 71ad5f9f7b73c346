"""A benchmark, as the worker runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from workbench.cases.maker import Inputs
from workbench.cases.problem import Function, OpProblem
from workbench.cases.recipe import Case
from workbench.checking.calling import Outputs, evaluate
from workbench.checking.comparing import compare, mismatch
from workbench.checking.expectations import Rejected
from workbench.checking.report import Started
from workbench.checking.subject import prepare
from workbench.checking.trial import Trial
from workbench.devices.device import VERSIONS, Device
from workbench.errors import UsageError
from workbench.timing import peers
from workbench.timing.profiling import profile
from workbench.timing.report import Cell
from workbench.timing.request import BenchRequest
from workbench.timing.timers import Call, peak_flops, side_by_side, wall_time
from workbench.tracebacks import headline
from workbench.workers.channel import Channel

_CANDIDATE, _COPY = " candidate", " copy"  # No peer's name starts with a space.
_JUDGED_ROWS = 24


def run(request: BenchRequest, device: Device, channel: Channel) -> None:
    bench = Bench.of(request, device, channel)
    channel.emit(Started(len(bench.cases), device.describe(), VERSIONS))
    for case in bench.cases:
        channel.begin("making the inputs", case)
        try:
            channel.emit(bench.bound(case) if device.target.is_fake else bench.measure(case))
        except Rejected as reason:
            channel.emit(Cell(case, left_out={bench.trial.subject.snapshot.name: str(reason)}))
        device.release_memory()


def first_call(request: BenchRequest, device: Device, channel: Channel) -> float | None:
    bench = Bench.of(request, device, channel)
    if not bench.cases:
        return None
    inputs = bench.inputs(case := bench.cases[0])
    channel.begin("the first call", case, is_candidate=True)
    try:
        with bench.trial.subject.running(), torch.no_grad():
            return wall_time(bench.call(bench.trial.subject.function, inputs), device)
    except (Exception, SystemExit):  # The check says what is wrong.
        return None


@dataclass
class Bench:
    request: BenchRequest
    trial: Trial
    cases: list[Case]

    @classmethod
    def of(cls, request: BenchRequest, device: Device, channel: Channel) -> "Bench":
        device.start_job()
        trial = Trial(prepare(request.layer, request.candidate, device, channel), channel)
        problem = trial.problem
        dtypes = request.dtypes or (problem.dtypes[:1] if problem.is_example else problem.dtypes)
        cases = problem.timed() if request.cases is None else request.cases
        known = peers.makers(problem, "")
        if unknown := [name for name in request.peers or () if name not in known]:
            raise UsageError(f"unknown peer {unknown[0]!r}; the peers are {', '.join(known)}")
        cases = problem.spelt_out(cases, dtypes, device.has_values)
        if request.most_elements and not device.target.is_fake:
            cases = [c for c in cases if problem.size(c) <= request.most_elements] or cases[:1]
        return cls(request, trial, cases)

    def inputs(self, case: Case) -> Inputs:
        inputs, place = self.trial.problem.build(case), self.trial.device.place
        if case.layout != "contiguous":
            return self.trial.place(case, inputs).inputs
        return inputs.replaced(
            {name: tensor.to(place) for name, tensor in inputs.tensors().items()}
        )

    def call(self, function: Function, inputs: Inputs) -> Call:
        args, kwargs = self.trial.problem.arguments(inputs.values)
        return partial(self.trial.problem.bound(function, inputs.values), *args, **kwargs)

    def _cost(self, case: Case, inputs: Inputs | None) -> tuple[int, int]:
        problem = self.trial.problem
        if isinstance(problem, OpProblem):
            return problem.spec.cost(getattr(torch, case.dtype).itemsize, **dict(case.settings))
        inputs = inputs or problem.build(case)
        moved = [*inputs.tensors().values(), *self.trial.expectations.run(inputs).values()]
        return sum(tensor.nbytes for tensor in moved), 0

    def bound(self, case: Case) -> Cell:
        size, flops = self._cost(case, None)
        if not (chip := self.trial.device.target.chip):
            return Cell(case, size, flops)
        rate = chip.float32_flops if case.dtype == "float32" else chip.half_flops
        return Cell(case, size, flops, bound=max(size / chip.bytes_per_second, flops / rate))

    def judge(self, case: Case, inputs: Inputs) -> Callable[[Outputs], str]:
        """What is wrong with outputs for these inputs. Of many rows, some stand for all."""
        expectations, problem = self.trial.expectations, self.trial.problem
        batched = [name for name, role in inputs.roles.items() if role == "activation"]
        rows: torch.Tensor | None = None
        if (
            problem.has_free_rank
            and case.rank == 2
            and len(inputs.values[batched[0]]) > _JUDGED_ROWS
        ):
            rows = torch.linspace(0, len(inputs.values[batched[0]]) - 1, _JUDGED_ROWS).long()
            inputs = inputs.replaced({name: inputs.values[name][rows] for name in batched})
            case = case.changed(**dict.fromkeys(problem.batch_dims, _JUDGED_ROWS))
        on_host = inputs.replaced({n: t.to("cpu", copy=True) for n, t in inputs.tensors().items()})
        expected = expectations.for_inputs(case, on_host)

        def judge(outputs: Outputs) -> str:
            outputs = {n: (out if rows is None else out[rows]).cpu() for n, out in outputs.items()}
            seek = partial(expectations.seek_second_opinions, expected)
            return (
                mismatch(case, outputs, expected) or compare(case, outputs, expected, seek)
            ).detail

        return judge

    def own_inputs(self, inputs: Inputs, writes: tuple[str, ...] = ()) -> Inputs:
        written = (*writes, *self.trial.problem.reference_writes)
        return inputs.replaced({name: inputs.values[name].clone() for name in written})

    def try_candidate(
        self, function: Function, inputs: Inputs, judge: Callable[[Outputs], str]
    ) -> tuple[str, str]:
        """Why it cannot be timed on these inputs, and what is wrong with its result."""
        subject = self.trial.subject
        try:
            with subject.running():
                if obstacle := subject.obstacle(inputs):
                    return obstacle, ""
                own = self.own_inputs(inputs, subject.writes)
                outputs = evaluate(subject.problem, function, own, subject.writes)
            return "", judge(outputs)
        except (Exception, SystemExit) as error:
            return "it raises", headline(error)

    def measure(self, case: Case) -> Cell:
        subject, device, channel = self.trial.subject, self.trial.device, self.trial.channel
        problem, name = subject.problem, subject.snapshot.name
        inputs = self.inputs(case)
        size, flops = self._cost(case, inputs)
        judge = self.judge(case, inputs)

        channel.begin("running the candidate", case, is_candidate=True)
        obstacle, fault = self.try_candidate(subject.function, inputs, judge)
        if obstacle:
            return Cell(case, size, flops, fault=fault, left_out={name: obstacle})
        calls = {_CANDIDATE: self.call(subject.function, self.own_inputs(inputs, subject.writes))}

        left_out = {}
        for peer, make in peers.makers(problem, name).items():
            if self.request.peers is not None and peer not in self.request.peers:
                continue
            channel.begin(f"preparing the peer {peer}", case)
            try:
                if not (function := make(case, inputs)):
                    continue
                if wrong := judge(evaluate(problem, function, self.own_inputs(inputs))):
                    left_out[peer] = f"its result is wrong: {wrong}"
                else:
                    calls[peer] = self.call(function, self.own_inputs(inputs))
            except Exception as error:
                left_out[peer] = str(error) if type(error) is LookupError else headline(error)
        source = torch.ones(max(1, size // 8), device=device.place)
        calls[_COPY] = partial(torch.empty_like(source).copy_, source)

        with subject.running(), torch.no_grad():
            timings = side_by_side(
                calls,
                device,
                partial(channel.begin, "timing", case, True),
                self.request.between_matmuls,
            )
            peak, steps = profile(calls[_CANDIDATE], device)
        candidate, copy = timings.pop(_CANDIDATE), timings.pop(_COPY)
        bound = max(copy.median, flops / peak_flops(getattr(torch, case.dtype), device))
        rest = (*timings.values(),)
        return Cell(case, size, flops, candidate, rest, copy, bound, fault, left_out, peak, steps)
