"""`tune`: finds a kernel's best configs on a target, and saves them for production."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from workbench.api.check import check
from workbench.api.timing_jobs import shares
from workbench.candidates.capture import Candidate, freeze
from workbench.candidates.op_ref import OpRef
from workbench.core.case import Case, Cases, parse_cases, parse_dtypes, several
from workbench.core.declarations import FakeDevice
from workbench.core.errors import CouldNotRun, UsageError
from workbench.core.reports.base import to_plain
from workbench.core.reports.shipping import TuneData, Winner
from workbench.core.targets import Target
from workbench.jobs import target_choice
from workbench.jobs.entries import Job, run_sweep
from workbench.jobs.promote.destination import destination
from workbench.jobs.requests import BenchRequest, SweepRequest
from workbench.jobs.tune.tables import add_winners
from workbench.views import text
from workbench.workers import pool
from workbench.workers.output import Output
from workbench.workers.protocol import WorkerLost

Setting = tuple[tuple[str, Any], ...]
Item = TypeVar("Item")
_CHECKING_SHARE = 0.6  # Of the budget. The rest is for timing.
_MOST_SETTINGS = 10_000
_TOO_NOISY = "the timings were too noisy to compare"


class TuneReport(TuneData):
    __repr__ = text.tune_text

    def save(self, into: str | None = None) -> Path:
        """Adds the best configs to the table that production reads, in the package `into`."""
        if not (winners := [winner for winner in self.winners if not winner.is_noisy]):
            raise UsageError(f"there are no configs to save: {self.reason or _TOO_NOISY}")
        home = destination(into)
        path = add_winners(home, self.op, self.candidate, self.digest, to_plain(winners))
        promoted = [each.get("digest") for each in home.documents(self.op, "kernel").values()]
        self.awaits_promotion = bool(self.digest) and self.digest not in promoted
        self.saved_to = str(path)
        return path


def _shuffled(space: Mapping[str, Sequence[Any]], count: int) -> Iterator[Setting]:
    """So that a sweep which is cut short has still seen all of the space."""
    for index in random.Random(0).sample(range(count), min(count, _MOST_SETTINGS)):
        setting = []
        for name, values in space.items():
            index, at = divmod(index, len(values))
            setting.append((name, values[at]))
        yield tuple(setting)


def tune(
    op: Candidate | OpRef,
    candidate: Candidate,
    space: Mapping[str, Any],
    *,
    budget: float = 120,
    target: str | FakeDevice | None = None,
    cluster: str | None = None,
    example: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dtypes: Any = None,
    cases: Cases = None,
    most_elements: int | None = None,
    timeout: float = pool.DEFAULT_TIMEOUT,
    on_result: Callable[[TuneReport], None] = lambda report: None,
    cancel: threading.Event | None = None,
) -> TuneReport:
    """Sweep the kernel's keyword arguments, as in {"block": [512, 1024]}, for `budget` seconds.

    Each config is checked in full, and those that pass are timed side by side on `cases`.
    On a `cluster`, the configs and then the cases are shared among its devices.
    """
    space = {name: several(values) for name, values in space.items()}
    values = [value for each in space.values() for value in each]
    if not (count := math.prod(map(len, space.values()))) or not space:
        raise UsageError('give each parameter its values, as in {"block": [512, 1024]}')
    if not all(value is None or isinstance(value, int | float | str) for value in values):
        raise UsageError("a parameter's values must be numbers, strings, booleans or None")
    start, where = time.monotonic(), target_choice.resolve(target, cluster)
    layer, snapshot = OpRef.of(op, example, kwargs), freeze(candidate)
    if layer.world_size:
        raise UsageError(f"{layer.name} is a collective, which cannot be tuned")
    report = TuneReport(layer.name, snapshot.name, where.name, snapshot.source_digest, count)
    lock = threading.Lock()

    def try_setting(setting: Setting, cancel: threading.Event | None) -> None:
        options: dict[str, Any] = {"dtypes": dtypes, "timeout": timeout, "cancel": cancel}
        verdict = check(layer, replace(snapshot, parameters=setting), target=where, **options)
        with lock:
            if verdict.passed:
                report.valid_configs.append(dict(setting))
            else:
                why = verdict.failure.first.detail if verdict.failure else verdict.reason
                report.dropped[" ".join(f"{n}={v}" for n, v in setting)] = why.splitlines()[0]
            on_result(report)

    settings = _until(start + _CHECKING_SHARE * budget, _shuffled(space, count))
    pool.fan_out(where, try_setting, settings, cancel)
    if where.is_fake or not report.valid_configs:
        report.reason = "a fake target has no timings" if report.valid_configs else "none passed"
        return report
    chosen = parse_cases(cases), parse_dtypes(dtypes)
    request = BenchRequest(layer, snapshot, *chosen, most_elements=most_elements, timeout=timeout)
    try:
        timed = _winners(report.valid_configs, request, where, start + budget, cancel)
        report.winners = [winner for winner in timed if not winner.is_noisy]
        report.noisy = [winner.case for winner in timed if winner.is_noisy]
        if report.noisy:
            share = f" on {len(report.noisy)} of {len(timed)} inputs" * bool(report.winners)
            report.reason = f"{_TOO_NOISY}{share}; tune again on a quieter machine"
    except CouldNotRun as reason:
        report.reason = str(reason)
    except WorkerLost as lost:
        report.reason = lost.reason
    return report


def _until(deadline: float, items: Iterable[Item]) -> Iterator[Item]:
    """The first item, however late it is."""
    for item in items:
        yield item
        if time.monotonic() > deadline:
            return


def _winners(
    valid_configs: list[dict[str, Any]],
    request: BenchRequest,
    where: Target,
    deadline: float,
    cancel: threading.Event | None,
) -> list[Winner]:
    settings = tuple(tuple(setting.items()) for setting in valid_configs)
    requests = shares(request, where, cancel)
    by_share: list[dict[Case, Winner]] = [{} for _ in requests]

    def sweep(index: int, cancel: threading.Event | None) -> None:
        share = SweepRequest(requests[index], settings, deadline - time.monotonic())
        job = Job(run_sweep, where, share, request.timeout, cancel=cancel, output=Output(False))
        job.on_event = lambda winner: by_share[index].update({winner.case: winner})
        pool.run(job)

    pool.fan_out(where, sweep, _until(deadline, range(len(requests))), cancel)
    return [winner for winners in by_share for winner in winners.values()]
