"""The function that starts each job. Each imports its work inside, so a caller loads no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from workbench.core.case import Case
from workbench.core.reports.check import Finished
from workbench.core.reports.diff import Diff
from workbench.jobs.e2e.result import ModelResult
from workbench.jobs.requests import (
    BenchRequest,
    CheckRequest,
    DiffRequest,
    ModelRequest,
    SweepRequest,
)
from workbench.workers import job
from workbench.workers.channel import Channel

if TYPE_CHECKING:
    from workbench.devices.device import Device


def _warm_up() -> Iterator[None]:
    from workbench.jobs import warm_up

    return warm_up.steps()


@dataclass
class Job(job.Job[job.Request, job.Result]):
    """For a worker that has been warmed up for checks."""

    warm_up: job.WarmUp = field(default=_warm_up, kw_only=True)


def run_check(request: CheckRequest, device: "Device", channel: Channel) -> Finished:
    from workbench.jobs.check import loop
    from workbench.jobs.check.case_runner import KernelCaseRunner

    device.start_job(request.exhaustive, request.debugging)
    op, candidate = request.layer, request.candidate
    if op.world_size:
        from workbench.jobs.collectives.case_runner import RankCaseRunner  # It loads Numba.

        return loop.run(request, RankCaseRunner(op.world_size, candidate, device, channel))
    return loop.run(request, KernelCaseRunner(op, candidate, device, channel, request.backward))


def run_bench(request: BenchRequest, device: "Device", channel: Channel) -> None:
    from workbench.jobs.bench import loop, regression

    if request.earlier:
        regression.run(request, device, channel)
    elif request.layer.world_size:
        from workbench.jobs.collectives.bench import RankBench  # It loads Numba.

        loop.run(RankBench(request, device, channel))
    else:
        loop.run(loop.Bench(request, device, channel))


def time_first_call(request: BenchRequest, device: "Device", channel: Channel) -> float | None:
    from workbench.jobs.bench.loop import Bench

    return Bench(request, device, channel).first_call()


def list_cases(request: BenchRequest, device: "Device", channel: Channel) -> list[Case]:
    from workbench.jobs.bench.loop import Bench

    return Bench(request, device, channel).cases


def run_sweep(request: SweepRequest, device: "Device", channel: Channel) -> None:
    from workbench.jobs.tune import sweep

    sweep.run(request, device, channel)


def run_diff(request: DiffRequest, device: "Device", channel: Channel) -> Diff:
    from workbench.jobs.diff import tiles

    return tiles.run(request, device, channel)


def run_comparison(request: ModelRequest, device: "Device", channel: Channel) -> ModelResult:
    from workbench.jobs.e2e import comparison

    return comparison.run(request, device, channel)


def gather_facts(request: CheckRequest, device: "Device", channel: Channel) -> dict[str, Any]:
    from workbench.jobs.promote import facts

    return facts.gather(request, device, channel)


def save_inputs(request: CheckRequest, device: "Device", channel: Channel) -> dict[str, Any]:
    from workbench.jobs import export

    return export.save_inputs(request, device, channel)


def list_implementations(ops: tuple[str, ...] | None, *_: object) -> dict[str, tuple[str, ...]]:
    from layerops.dispatch.registry import OPS
    from workbench.jobs.implementations import names_of

    return {op: names_of(op) for op in ops or OPS}


def list_backends(request: None, *_: object) -> dict[str, str]:
    """The type of device that each kernel backend runs on."""
    from layerops.dispatch.backends import BACKENDS

    return {name: kind for name, (kind, _) in BACKENDS.items()}


def copy_source(op_and_implementation: tuple[str, str], *_: object) -> str:
    from workbench.jobs.implementations import source_of

    return source_of(*op_and_implementation)
