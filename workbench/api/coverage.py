"""`coverage`: every op by implementation by dtype by target, from real checks."""

from collections.abc import Callable, Iterable
from typing import Any

from workbench.api.check import check
from workbench.core.case import DTYPES, Cases, parse_cases, several
from workbench.core.reports.installation import STANDS_IN, CoverageData, Entry
from workbench.core.targets import CPU, Target
from workbench.jobs import target_choice
from workbench.jobs.entries import Job, list_backends, list_implementations
from workbench.views import text
from workbench.workers import pool


class CoverageReport(CoverageData):
    __repr__ = text.coverage_text


def implementations(ops: Iterable[str] | None = None) -> dict[str, tuple[str, ...]]:
    """The names of each op's implementations, as a worker finds them."""
    names = None if ops is None else several(ops)
    return pool.run(Job(list_implementations, CPU, names))


def backends() -> dict[str, str]:
    return pool.run(Job(list_backends, CPU, None))


def _runs_on(device: str | None, target: Target) -> bool:
    if device:  # torch calls AMD's GPUs "cuda" too.
        return target.family.replace("rocm", "cuda") == device
    return not target.is_emulated  # On a fake device, the CPU would be running them.


def _entry(op: str, name: str, target: str, has: tuple[str, ...], cases: Cases) -> Entry:
    if name not in has:
        tuned = [each for each in backends() if each in has]
        gap = f"it has a {tuned[0]} kernel, and no {name} one" if tuned else ""
        return Entry(op, name, target, dict.fromkeys(DTYPES, STANDS_IN), gap)
    report = check(op, name, target=target, cases=cases, keep_going=True, echo=False)
    dtypes = {}
    named = {case.dtype for case in parse_cases(cases) or ()}
    for dtype in (each for each in DTYPES if each in named or "" in named or not named):
        seen = {result.status for result in report.results if result.case.dtype == dtype}
        has_passed = "passed" in seen and report.finished
        unfailed = "passed" if has_passed else "could_not_run"
        dtypes[dtype] = "failed" if "failed" in seen else unfailed
    why = report.failure.first.detail if report.failure else report.reason or "a dtype was skipped"
    return Entry(op, name, target, dtypes, why * (set(dtypes.values()) != {"passed"}))


def coverage(
    ops: Any = None,
    *,
    targets: Any = None,
    only: Any = None,
    cases: Cases = None,
    on_result: Callable[[CoverageReport], None] | None = None,
) -> CoverageReport:
    """A gap is an implementation that does not pass, or an op that is tuned for one device only.

    `only` names implementations. The targets default to the CPU, any real GPU, and both fake ones.
    """
    targets = targets or ["cpu", target_choice.default_target().name, "fake:cuda", "fake:rocm"]
    devices = backends()
    names = several(only or ("reference", "compiled", *devices))
    known = implementations(ops or None)
    plan = [
        (op, n, t)
        for op in known
        for n in names
        for t in dict.fromkeys(several(targets))
        if _runs_on(devices.get(n), Target(t))
    ]
    report = CoverageReport(len(plan))
    for op, name, target in plan:
        report.results.append(_entry(op, name, target, known[op], cases))
        if on_result:
            on_result(report)
    return report
