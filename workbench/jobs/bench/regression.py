"""Times two versions of a kernel, in the worker.

They take turns, each in a fresh process for each round, since where a process happens to lie in
memory moves all of its times together.
"""

import contextlib
from collections.abc import Iterator

from workbench.candidates.snapshot import Snapshot
from workbench.core.case import Case
from workbench.core.errors import CouldNotRun
from workbench.core.reports.bench import Measurement, Timing
from workbench.core.reports.check import Started
from workbench.devices.device import VERSIONS, Device
from workbench.jobs.bench.loop import NOT_TIMED, Bench, Staged
from workbench.jobs.bench.runner import CANDIDATE, TimedRunner
from workbench.jobs.requests import BenchRequest
from workbench.workers.channel import Channel
from workbench.workers.remote import Remote

_ROUNDS = 7
_GROUP_ELEMENTS = 2**27  # Inputs are kept over the rounds, so many at a time.


def _groups(bench: Bench) -> Iterator[list[Case]]:
    group, size = list[Case](), 0
    for case in bench.cases:
        if group and size + bench.kernel.problem.size(case) > _GROUP_ELEMENTS:
            yield group
            group, size = [], 0
        group.append(case)
        size += bench.kernel.problem.size(case)
    yield group


class _Version:
    def __init__(self, bench: Bench, snapshot: Snapshot, name: str) -> None:
        self._bench, self._snapshot, self.name = bench, snapshot, name
        self.rounds: dict[Case, list[Timing]] = {}
        self.faults: dict[Case, str] = {}
        self.left_out: dict[Case, str] = {}

    def time(self, cases: list[Staged]) -> None:
        bench = self._bench
        with contextlib.closing(Remote(TimedRunner, bench.device.target, bench.channel)) as runner:
            bench.kernel = bench.kernel.loaded_in(runner, self._snapshot)
            for staged in cases:
                with bench.staging(staged, [runner]):
                    case, (reason, fault) = staged.case, bench.try_candidate(staged)
                    self.left_out[case] = self.left_out.get(case) or reason
                    self.faults[case] = self.faults.get(case) or fault
                    if not reason:
                        timing = bench.side_by_side(case, {CANDIDATE: runner})[CANDIDATE]
                        self.rounds.setdefault(case, []).append(timing)

    def timing(self, case: Case) -> Timing | None:
        if self.left_out[case]:
            return None
        rounds = self.rounds[case]
        medians = tuple(each.median for each in rounds)
        return Timing(self.name, medians, sum(each.is_disturbed for each in rounds))


def _measurement(case: Case, now: _Version, then: _Version) -> Measurement:
    left_out = {each.name: each.left_out[case] for each in (now, then) if each.left_out[case]}
    if wrong := then.faults[case]:
        left_out[then.name] = f"its result is wrong: {wrong}"
    earlier = None if wrong else then.timing(case)
    peers = (earlier,) if earlier else ()
    return Measurement(
        case, candidate=now.timing(case), peers=peers, fault=now.faults[case], left_out=left_out
    )


def run(request: BenchRequest, device: Device, channel: Channel) -> None:
    assert request.earlier
    revision, snapshot = request.earlier
    bench = Bench(request, device, channel)
    bench.kernel.runner.close()
    now = _Version(bench, request.candidate, request.candidate.name)
    then = _Version(bench, snapshot, revision)
    channel.emit(Started(len(bench.cases), bench.ran_on, VERSIONS))

    def take_turns(cases: list[Staged], rounds: int) -> None:
        for turn in range(rounds if cases else 0):
            for version in (now, then) if turn % 2 else (then, now):
                try:
                    version.time(cases)
                except CouldNotRun as reason:
                    raise CouldNotRun(f"at {version.name}, {reason}") from None

    for group in _groups(bench):
        cases = []
        for case in group:
            try:
                cases.append(bench.staged(case))
            except NOT_TIMED as reason:
                channel.emit(Measurement(case, left_out={now.name: str(reason)}))
        take_turns(cases, _ROUNDS)
        # Among many inputs, one looks slower by chance. It must still, after twice as many more.
        found = [_measurement(staged.case, now, then) for staged in cases]
        doubtful = [s for s, each in zip(cases, found) if each.is_slowdown or each.is_noisy]
        take_turns(doubtful, 2 * _ROUNDS)
        for staged in cases:
            channel.emit(_measurement(staged.case, now, then))
