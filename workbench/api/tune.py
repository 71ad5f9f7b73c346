"""`tune`: finds a kernel's best settings on a target, and saves them for production."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from workbench.candidates.freezing import Candidate, freeze
from workbench.cases.recipe import Case, Cases, parse_cases, parse_dtypes, several
from workbench.checking.api import check
from workbench.checking.request import Layer
from workbench.devices.declarations import FakeDevice
from workbench.devices.targets import Target
from workbench.errors import CouldNotRun, UsageError
from workbench.reports import Report, Status, to_plain
from workbench.shipping.destination import destination
from workbench.shipping.tables import add_winners
from workbench.timing.request import BenchRequest, SweepRequest
from workbench.timing.sharing import shares, timing_job
from workbench.workers import pool, targeting
from workbench.workers.protocol import WorkerLost

Setting = tuple[tuple[str, Any], ...]
Item = TypeVar("Item")
_CHECKING_SHARE = 0.6  # Of the budget. The rest is for timing.
_MOST_SETTINGS = 10_000
_TOO_NOISY = "the timings were too noisy to call"


@dataclass(frozen=True)
class Winner:
    case: Case
    parameters: dict[str, Any]
    seconds: float
    slowest_seconds: float
    hardware: str
    dtypes: list[str]
    sizes: tuple[int, ...]
    is_noisy: bool = False  # The timings were too noisy to call, so it has won nothing.


@dataclass(repr=False)
class TuneReport(Report):
    op: str
    candidate: str
    target: str
    digest: str
    planned: int
    sound: list[dict[str, Any]] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # A setting, and how it fails.
    winners: list[Winner] = field(default_factory=list)
    reason: str = ""
    saved_to: str = ""
    noisy: list[Case] = field(default_factory=list)  # Timed, but too noisy to have a winner.
    awaits_promotion: bool = False  # The saved winners are for source that production lacks.

    @property
    def status(self) -> Status:
        return "passed" if self.winners else "could_not_run" if self.sound else "failed"

    def save(self, into: str | None = None) -> Path:
        """Adds the winners to the table that production reads, in the package `into`."""
        if not (winners := [winner for winner in self.winners if not winner.is_noisy]):
            raise UsageError(f"there are no winners to save: {self.reason or _TOO_NOISY}")
        home = destination(into)
        path = add_winners(home, self.op, self.candidate, self.digest, to_plain(winners))
        promoted = [each.get("digest") for each in home.documents(self.op, "kernel").values()]
        self.awaits_promotion = bool(self.digest) and self.digest not in promoted
        self.saved_to = str(path)
        return path

    def __str__(self) -> str:
        from workbench.views.shipping import tune_text

        return tune_text(self)

    __repr__ = __str__


def _shuffled(space: Mapping[str, Sequence[Any]], count: int) -> Iterator[Setting]:
    """So that a sweep which is cut short has still seen all of the space."""
    for index in random.Random(0).sample(range(count), min(count, _MOST_SETTINGS)):
        setting = []
        for name, values in space.items():
            index, at = divmod(index, len(values))
            setting.append((name, values[at]))
        yield tuple(setting)


def tune(
    op: Candidate | Layer,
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

    Each setting is checked in full, and those that pass are timed side by side on `cases`.
    On a `cluster`, the settings and then the cases are shared among its devices.
    """
    space = {name: several(values) for name, values in space.items()}
    values = [value for each in space.values() for value in each]
    if not (count := math.prod(map(len, space.values()))) or not space:
        raise UsageError('give each parameter its values, as in {"block": [512, 1024]}')
    if not all(value is None or isinstance(value, int | float | str) for value in values):
        raise UsageError("a parameter's values must be numbers, strings, booleans or None")
    start, where = time.monotonic(), targeting.resolve(target, cluster)
    layer, snapshot = Layer.of(op, example, kwargs), freeze(candidate)
    if layer.world_size:
        raise UsageError(f"{layer.name} is a collective, which cannot be tuned")
    report = TuneReport(layer.name, snapshot.name, where.name, snapshot.source_digest, count)
    lock = threading.Lock()

    def try_setting(setting: Setting, cancel: threading.Event | None) -> None:
        options: dict[str, Any] = {"dtypes": dtypes, "timeout": timeout, "cancel": cancel}
        verdict = check(layer, replace(snapshot, parameters=setting), target=where, **options)
        with lock:
            if verdict.passed:
                report.sound.append(dict(setting))
            else:
                why = verdict.failure.first.detail if verdict.failure else verdict.reason
                report.dropped[" ".join(f"{n}={v}" for n, v in setting)] = why.splitlines()[0]
            on_result(report)

    settings = _until(start + _CHECKING_SHARE * budget, _shuffled(space, count))
    pool.fan_out(where, try_setting, settings, cancel)
    if where.is_fake or not report.sound:
        report.reason = "a fake target has no timings" if report.sound else "no setting passed"
        return report
    request = BenchRequest(
        layer,
        snapshot,
        parse_cases(cases),
        parse_dtypes(dtypes),
        None,
        most_elements,
        False,
        timeout,
    )
    try:
        timed = _winners(report.sound, request, where, start + budget, cancel)
        report.winners = [winner for winner in timed if not winner.is_noisy]
        report.noisy = [winner.case for winner in timed if winner.is_noisy]
        if report.noisy:
            share = f" on {len(report.noisy)} of {len(timed)} inputs" * bool(report.winners)
            report.reason = f"{_TOO_NOISY}{share}; tune again on a quieter machine"
    except CouldNotRun as reason:
        report.reason = str(reason)
    except WorkerLost as lost:
        report.reason = f"the worker {lost}, while {lost.activity.description}"
    return report


def _until(deadline: float, items: Iterable[Item]) -> Iterator[Item]:
    """The first item, however late it is."""
    for item in items:
        yield item
        if time.monotonic() > deadline:
            return


def _winners(
    sound: list[dict[str, Any]],
    request: BenchRequest,
    where: Target,
    deadline: float,
    cancel: threading.Event | None,
) -> list[Winner]:
    settings = tuple(tuple(setting.items()) for setting in sound)
    requests = shares(request, where, cancel)
    by_share: list[dict[Case, Winner]] = [{} for _ in requests]

    def sweep(index: int, cancel: threading.Event | None) -> None:
        job = timing_job("workbench.timing.sweep:run", where, requests[index], cancel)
        job.request = SweepRequest(requests[index], settings, deadline - time.monotonic())
        job.on_event = lambda winner: by_share[index].update({winner.case: winner})
        pool.run(job)

    pool.fan_out(where, sweep, _until(deadline, range(len(requests))), cancel)
    return [winner for winners in by_share for winner in winners.values()]
