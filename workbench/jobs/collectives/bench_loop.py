"""A collective's benchmark, as the worker runs it. A call takes as long as its slowest rank."""

from functools import partial

from layerops.collectives.implementations import IMPLEMENTATIONS
from workbench.candidates.capture import PRODUCTION
from workbench.core.case import Case
from workbench.core.errors import KernelFault, UsageError
from workbench.core.reports.bench import Measurement
from workbench.core.reports.check import Started
from workbench.devices.device import VERSIONS, Device
from workbench.jobs.bench.rounds import Sample, interleave
from workbench.jobs.bench.runner import CANDIDATE, COPY
from workbench.jobs.collectives.case_runner import FATAL, RankCaseRunner, case_runner_of
from workbench.jobs.collectives.problem import delays_of
from workbench.jobs.collectives.timed_rank import IN_PLACE
from workbench.jobs.requests import BenchRequest
from workbench.workers.channel import Channel

# Longer than a single op's samples, since ranks leave a barrier a scheduler's tick apart.
_SAMPLE_SECONDS, _CELL_SECONDS = 0.008, 0.4


def _peers(request: BenchRequest, device: Device) -> tuple[str, ...]:
    backend = "gloo" if device.kind == "cpu" else "nccl"
    if request.peers is None:
        return (backend,) if request.candidate.implementation else (backend, PRODUCTION)
    known = (backend, backend + IN_PLACE, PRODUCTION, *IMPLEMENTATIONS)
    if unknown := [name for name in request.peers if name not in known]:
        raise UsageError(f"unknown peer {unknown[0]!r}; the peers are {', '.join(known)}")
    return request.peers


def run(request: BenchRequest, device: Device, channel: Channel) -> None:
    peers = _peers(request, device)
    with case_runner_of(request, device, channel) as case_runner:
        problem = case_runner.problem
        given = problem.timed() if request.cases is None else request.cases
        cases = problem.spelt_out(given, request.dtypes or problem.dtypes, True)
        if any(delays_of(case) for case in cases):
            raise UsageError("a delayed rank is for checks; it would spoil a timing")
        if most := request.most_elements:
            cases = [case for case in cases if problem.size(case) <= most] or cases[:1]
        channel.emit(Started(len(cases), case_runner.ranks.describe(), VERSIONS))
        for case in cases:
            result = case_runner.attempt(case).result
            if result.status == "skipped" or result.kind in ("raised", *FATAL):
                left_out = {request.candidate.name: result.detail.splitlines()[0]}
                fault = result.detail if result.status == "failed" else ""
                channel.emit(Measurement(case, fault=fault, left_out=left_out))
                if result.kind in FATAL:
                    return
                continue
            try:
                channel.emit(_measure(case_runner, case, peers, result.detail))
            except KernelFault as error:
                channel.emit(Measurement(case, fault=str(error)))
                return


def _measure(
    case_runner: RankCaseRunner, case: Case, peers: tuple[str, ...], fault: str
) -> Measurement:
    ranks, sources = case_runner.ranks, [*case_runner.expect(case).inputs.tensors().values()]
    ranks.ask("stage", [(source, case.layout) for source in sources], case)
    unsupported_reasons = {
        peer: ranks.ask("unsupported_reason", [(peer,)] * ranks.size, case)[0] for peer in peers
    }
    names = [CANDIDATE, *(peer for peer in peers if not unsupported_reasons[peer]), COPY]

    def sample(name: str, count: int) -> Sample:
        return Sample(max(ranks.ask("sample", [(name, count)] * ranks.size, case)))

    # Every rank must make the same calls, so their number is settled here.
    estimates = {name: min(sample(name, 3).seconds for _ in range(2)) for name in names}
    counts = {name: max(2, int(_SAMPLE_SECONDS / estimates[name])) for name in names}
    samplers = {name: partial(sample, name, counts[name]) for name in names}
    candidate, *others, copy = interleave(samplers, estimates, _CELL_SECONDS).values()
    left_out = {peer: why for peer, why in unsupported_reasons.items() if why}
    size, flops = sources[0].nbytes, (ranks.size - 1) * sources[0].numel()
    return Measurement(
        case, size, flops, candidate, tuple(others), copy, copy.median, fault, left_out
    )
