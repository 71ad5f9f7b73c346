"""`bench`, as the caller's process runs it."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from workbench.candidates.freezing import PRODUCTION, Candidate, freeze
from workbench.cases.recipe import Cases, parse_cases, parse_dtypes, several
from workbench.checking.api import check
from workbench.checking.report import CheckReport, Started
from workbench.checking.request import Layer
from workbench.devices.declarations import FakeDevice
from workbench.errors import CouldNotRun
from workbench.timing.report import BenchReport, Cell
from workbench.timing.request import BenchRequest
from workbench.workers import pool, targeting
from workbench.workers.output import Output
from workbench.workers.protocol import WorkerLost


def bench(
    op: Candidate | Layer,
    candidate: Candidate = PRODUCTION,
    *,
    target: str | FakeDevice | None = None,
    example: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dtypes: Any = None,
    cases: Cases = None,
    peers: str | Iterable[str] | None = None,
    most_elements: int | None = None,
    between_matmuls: bool = False,
    timeout: float = pool.DEFAULT_TIMEOUT,
    on_result: Callable[[BenchReport], None] | None = None,
    cancel: threading.Event | None = None,
    verdict: CheckReport | None = None,
) -> BenchReport:
    """Check `candidate`, then time it beside its peers. A fake target gives a bound, and no time.

    `between_matmuls` times each call straight after a matrix product, as in a model.
    `most_elements` leaves out larger inputs. `verdict` is a check that you have already run.
    """
    where = targeting.resolve(target)

    def run(function: str, on_event: Callable[[Any], None] = lambda event: None) -> Any:
        silent = Output(echo=False)  # The check has shown what it prints.
        name = f"workbench.timing.job:{function}"
        return pool.run(pool.Job(name, where, request, timeout, on_event, cancel, silent))

    first_call = None
    with contextlib.suppress(CouldNotRun, WorkerLost):  # The check meets these too, and explains.
        op, candidate = Layer.of(op, example, kwargs), freeze(candidate)
        chosen = None if peers is None else several(peers)
        request = BenchRequest(
            op,
            candidate,
            parse_cases(cases),
            parse_dtypes(dtypes),
            chosen,
            most_elements,
            between_matmuls,
        )
        first_call = None if where.is_fake else run("first_call")
    if verdict is None:
        options: dict[str, Any] = {"dtypes": dtypes, "timeout": timeout, "cancel": cancel}
        verdict = check(op, candidate, target=target, example=example, kwargs=kwargs, **options)
    report = BenchReport(verdict.op, verdict.candidate, where.name, where.is_fake, verdict)
    report.first_call, report.reason = first_call, verdict.reason
    if verdict.status == "could_not_run":
        return report

    def on_event(event: Started | Cell) -> None:
        if isinstance(event, Started):
            report.planned, report.ran_on, _ = event
            report.cells.clear()
        else:
            report.cells.append(event)
            if on_result:
                on_result(report)

    try:
        run("run", on_event)
    except CouldNotRun as reason:
        report.reason = str(reason)
    except WorkerLost as lost:
        report.reason = f"the worker {lost}, while {lost.activity.description}"
        if lost.activity.is_candidate and lost.activity.case is not None:
            report.cells.append(Cell(lost.activity.case, fault=report.reason))
    if report.status == "could_not_run" and not report.reason:
        report.reason = "no case was timed"
    return report
