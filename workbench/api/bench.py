"""`bench`, as the caller's process runs it."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from workbench.api.check import CheckReport, check
from workbench.api.timing_jobs import shares, timing_job
from workbench.candidates.capture import PRODUCTION, Candidate, freeze
from workbench.candidates.op_ref import OpRef
from workbench.candidates.revisions import at_revision
from workbench.core.case import Cases, parse_cases, parse_dtypes, several
from workbench.core.declarations import FakeDevice
from workbench.core.errors import CouldNotRun, UsageError
from workbench.core.reports.bench import BenchData, Measurement
from workbench.core.reports.check import Started
from workbench.core.targets import Target
from workbench.jobs import target_choice
from workbench.jobs.entries import run_bench, time_first_call
from workbench.jobs.requests import BenchRequest
from workbench.views import html, text
from workbench.workers import pool
from workbench.workers.protocol import WorkerLost


class BenchReport(BenchData):
    check: CheckReport
    __str__ = text.bench_text
    _repr_html_ = html.bench_html


def bench(
    op: Candidate | OpRef,
    candidate: Candidate = PRODUCTION,
    *,
    target: str | FakeDevice | Target | None = None,
    cluster: str | None = None,
    world_size: int | None = None,
    example: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dtypes: Any = None,
    cases: Cases = None,
    peers: str | Iterable[str] | None = None,
    most_elements: int | None = None,
    between_matmuls: bool = False,
    against: str | None = None,
    timeout: float = pool.DEFAULT_TIMEOUT,
    on_result: Callable[[BenchReport], None] | None = None,
    cancel: threading.Event | None = None,
    verdict: CheckReport | None = None,
) -> BenchReport:
    """Check `candidate`, then time it beside its peers. A fake target gives a bound, and no time.

    `between_matmuls` times each call straight after a matrix product, as in a model.
    `most_elements` leaves out larger inputs. `verdict` is a check that you have already run.
    On a `cluster`, the inputs are shared among its devices. `world_size` is a collective's ranks.
    `against`, a git revision, times the kernel beside itself as it was, and fails on a slowdown.
    """
    where, first_call = target_choice.resolve(target, cluster), None
    if against is not None and where.is_fake:
        raise UsageError(f"{where.name} has no timings to compare; against= needs a real target")
    if against is not None and (peers is not None or between_matmuls or op == "all_reduce"):
        raise UsageError("against= goes with no other peer, between_matmuls or collective")
    with contextlib.suppress(CouldNotRun, WorkerLost):  # The check meets these too, and explains.
        layer, candidate = OpRef.of(op, example, kwargs, world_size), freeze(candidate)
        op, chosen = layer, None if peers is None else several(peers)
        if layer.world_size and between_matmuls:
            raise UsageError("between_matmuls is not for a collective")
        request = BenchRequest(
            layer,
            candidate,
            parse_cases(cases),
            parse_dtypes(dtypes),
            chosen,
            most_elements,
            between_matmuls,
            timeout,
        )
        if not (where.is_fake or layer.world_size):
            first_call = pool.run(timing_job(time_first_call, where, request, cancel))
    if verdict is None:
        options: dict[str, Any] = {"dtypes": dtypes, "timeout": timeout, "cancel": cancel}
        verdict = check(op, candidate, target=where, example=example, kwargs=kwargs, **options)
    report = BenchReport(verdict.op, verdict.candidate, where.name, where.is_fake, verdict)
    report.first_call, report.reason = first_call, verdict.reason
    if verdict.status == "could_not_run":
        return report
    try:
        with contextlib.ExitStack() as stack:
            if against is not None:
                earlier = stack.enter_context(at_revision(request.candidate, against))
                request, report.against = replace(request, earlier=(against, earlier)), against
            _measure(report, request, where, on_result, cancel)
    except CouldNotRun as reason:
        report.reason = str(reason)
    except WorkerLost as lost:
        report.reason = lost.reason
        if lost.activity.is_candidate and lost.activity.case is not None:
            report.cells.append(Measurement(lost.activity.case, fault=report.reason))
    if against is not None and report.passed:
        if not any(each.peers for each in report.cells):
            report.reason = f"its version at {against} could be timed on no input"
        elif any(each.is_noisy for each in report.cells):
            report.reason = f"the timings are too noisy to rule out a slowdown since {against}"
    if report.status == "could_not_run" and not report.reason:
        report.reason = "no case was timed"
    return report


def _measure(
    report: BenchReport,
    request: BenchRequest,
    where: Target,
    on_result: Callable[[BenchReport], None] | None,
    cancel: threading.Event | None,
) -> None:
    requests, lock = shares(request, where, cancel), threading.Lock()
    by_share: list[list[Measurement]] = [[] for _ in requests]

    def run(index: int, cancel: threading.Event | None) -> None:
        job, hardware = timing_job(run_bench, where, requests[index], cancel), ""

        def on_event(event: Started | Measurement) -> None:
            nonlocal hardware
            with lock:
                if isinstance(event, Started):
                    report.planned = max(event.planned, len(requests))
                    hardware, by_share[index] = job.located(event.ran_on), []
                else:
                    by_share[index].append(replace(event, ran_on=hardware))
                report.cells = [measurement for cells in by_share for measurement in cells]
                report.ran_on = "; ".join(dict.fromkeys(c.ran_on for c in report.cells)) or hardware
                if on_result and isinstance(event, Measurement):
                    on_result(report)

        job.on_event = on_event
        pool.run(job)

    pool.fan_out(where, run, range(len(requests)), cancel)
