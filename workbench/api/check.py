"""`check` and `debug`, as the caller's process runs them."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from workbench.candidates.capture import PRODUCTION, Candidate, freeze, name_of
from workbench.candidates.op_ref import OpRef
from workbench.core.case import Case, Cases, parse_cases, parse_dtypes, several
from workbench.core.declarations import FakeDevice
from workbench.core.errors import CouldNotRun, UsageError
from workbench.core.reports.check import CaseResult, CheckData, Failure, Started
from workbench.core.targets import Target
from workbench.fakegpu.context import Debugging
from workbench.jobs import target_choice
from workbench.jobs.check.reproduction import reproducing_test
from workbench.jobs.entries import Job, run_check
from workbench.jobs.requests import CheckRequest
from workbench.views import html, text
from workbench.workers import pool
from workbench.workers.output import Output
from workbench.workers.protocol import WorkerLost


class CheckReport(CheckData):
    __str__ = text.check_text
    _repr_html_ = html.check_html


def _default_seed() -> int:
    try:
        return int(os.environ.get("WORKBENCH_SEED") or 0)
    except ValueError:
        raise UsageError("WORKBENCH_SEED must be a whole number") from None


def check(
    op: Candidate | OpRef,
    candidate: Candidate = PRODUCTION,
    *,
    target: str | FakeDevice | Target | None = None,
    cluster: str | None = None,
    world_size: int | None = None,
    example: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    compile: bool = False,
    dtypes: Any = None,
    cases: Cases = None,
    seed: int | None = None,
    exhaustive: bool = False,
    keep_going: bool = False,
    timeout: float = pool.DEFAULT_TIMEOUT,
    on_result: Callable[[CheckReport], None] | None = None,
    cancel: threading.Event | None = None,
    echo: bool = True,
    _program: tuple[int, ...] | None = None,
) -> CheckReport:
    """Is `candidate` as close to the fp64 reference as the reference is, on every input?

    `op` is an op's name, or your own reference with `example=` (and `kwargs=`) for one call of it.
    `compile` also traces and exports it, and tests the ops that it registers with torch.library.
    The check stops at the first failure, unless told to `keep_going`. `timeout` is for one call.
    `on_result` gets the report so far after each case; `echo` passes on what the candidate prints.
    `cluster` is the address of a Ray cluster to run on. `world_size` is a collective's ranks.
    """
    where = target_choice.resolve(target, cluster)
    name = op.name if isinstance(op, OpRef) else name_of(op)
    report = CheckReport(name, name_of(candidate), where.name, backward=backward)
    report.cluster = where.cluster
    output = Output(echo) if _program is None else Output(limit=math.inf)

    def on_event(event: Started | CaseResult) -> None:
        if isinstance(event, Started):  # Twice, if a lost node's job is tried again.
            report.planned, report.versions = event.planned, event.versions
            report.ran_on, report.restriction = job.located(event.ran_on), event.restriction
            report.results.clear()
        else:
            report.results.append(event)
            report.planned = max(report.planned, len(report.results))
            if on_result:
                on_result(report)

    try:
        layer = OpRef.of(op, example, kwargs, world_size)
        report.world_size = layer.world_size
        if layer.world_size and (backward or compile or _program):
            raise UsageError(
                "a collective is checked in plain calls: no backward, compile or debug"
            )
        request = CheckRequest(
            layer,
            freeze(candidate),
            parse_cases(cases),
            parse_dtypes(dtypes),
            _default_seed() if seed is None else seed,
            backward,
            exhaustive,
            keep_going,
            None if _program is None else Debugging(_program),
            compile,
        )
        job = Job(run_check, where, request, timeout, on_event, cancel, output)
        job.devices = layer.world_size or 1
        report.observations, report.failure, report.repeats, report.batch_invariant = pool.run(job)
        report.finished = True
    except CouldNotRun as reason:
        report.reason = str(reason)
    except WorkerLost as lost:
        if lost.activity.case is not None and lost.activity.is_candidate:
            report.results.append(CaseResult(lost.activity.case, "failed", lost.kind, lost.fault))
        else:
            report.reason = lost.reason
    report.printed = output.text

    if failed := report.with_status("failed"):
        failure = report.failure or Failure(failed[0], failed[0])
        # A job that was lost has not said which attributes it had to set.
        has_settings = bool(report.observations.attributes) or not report.finished
        test = reproducing_test(request, where, failure, has_settings)
        report.failure = replace(failure, test=test)
    elif not report.reason and not report.passed:
        reasons = dict.fromkeys(result.detail for result in report.results)
        report.reason = "no case ran" + "".join(f"; {reason}" for reason in list(reasons)[:3])
    return report


def debug(
    op: Candidate | OpRef,
    candidate: Candidate,
    case: str | Case | CaseResult | CheckReport,
    program: int | Iterable[int] | None = None,
    **options: Any,
) -> CheckReport:
    """Run one case again, with `print` and `breakpoint()` live in one program of a Triton kernel.

    `case` may be a failed report, which also gives the target and the program at fault.
    """
    if isinstance(case, CheckReport):
        if not case.failure:
            raise UsageError("that report has no failure to run again; name a case")
        options = {
            "target": case.target,
            "cluster": case.cluster,
            "backward": case.backward,
        } | options
        case = case.failure.smallest
    if isinstance(case, CaseResult):
        program = case.program if program is None else program
        case = case.case
    chosen = (*several(program or 0), 0, 0)[:3]
    return check(op, candidate, cases=[case], _program=chosen, **options)
