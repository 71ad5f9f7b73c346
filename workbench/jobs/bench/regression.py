"""Times two versions of a kernel, in the worker.

They take turns, each in a fresh process for each round, since where a process happens to lie in
memory moves all of its times together.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from workbench.candidates.snapshot import Snapshot
from workbench.cases.recipe import Case
from workbench.checking.report import Started
from workbench.devices.device import VERSIONS, Device
from workbench.errors import CouldNotRun
from workbench.timing.job import NOT_TIMED, Bench, Staged
from workbench.timing.report import Cell, Timing
from workbench.timing.request import BenchRequest
from workbench.timing.runner import CANDIDATE, TimedRunner
from workbench.workers.channel import Channel
from workbench.workers.remote import Remote

_ROUNDS = 7
_GROUP_ELEMENTS = 2**27  # Inputs are kept over the rounds, so many at a time.


def _groups(bench: Bench) -> Iterator[list[Case]]:
    group, size = list[Case](), 0
    for case in bench.cases:
        if group and size + bench.subject.problem.size(case) > _GROUP_ELEMENTS:
            yield group
            group, size = [], 0
        group.append(case)
        size += bench.subject.problem.size(case)
    yield group


class _Version:
    def __init__(self, bench: Bench, snapshot: Snapshot, name: str) -> None:
        self._bench, self._snapshot, self.name = bench, snapshot, name
        self.rounds: dict[Case, list[Timing]] = {}
        self.faults: dict[Case, str] = {}
        self.obstacles: dict[Case, str] = {}

    def time(self, cases: list[Staged]) -> None:
        first = self._bench
        runner = Remote(TimedRunner, first.device.target, first.channel)
        with contextlib.closing(runner):
            bench = replace(first, subject=first.subject.loaded_in(runner, self._snapshot))
            for staged in cases:
                with bench.staging(staged, [runner]):
                    obstacle, fault = bench.try_candidate(staged)
                    case = staged.case
                    self.obstacles[case] = self.obstacles.get(case) or obstacle
                    self.faults[case] = self.faults.get(case) or fault
                    if not obstacle:
                        timing = bench.side_by_side(case, {CANDIDATE: runner})[CANDIDATE]
                        self.rounds.setdefault(case, []).append(timing)

    def timing(self, case: Case) -> Timing | None:
        if self.obstacles[case]:
            return None
        rounds = self.rounds[case]
        medians = tuple(each.median for each in rounds)
        return Timing(self.name, medians, sum(each.is_disturbed for each in rounds))


def _cell(case: Case, now: _Version, then: _Version) -> Cell:
    left_out = {each.name: each.obstacles[case] for each in (now, then) if each.obstacles[case]}
    if wrong := then.faults[case]:
        left_out[then.name] = f"its result is wrong: {wrong}"
    earlier = None if wrong else then.timing(case)
    peers = (earlier,) if earlier else ()
    return Cell(
        case, candidate=now.timing(case), peers=peers, fault=now.faults[case], left_out=left_out
    )


def run(request: BenchRequest, device: Device, channel: Channel) -> None:
    assert request.earlier
    revision, snapshot = request.earlier
    bench = Bench.of(request, device, channel)
    bench.subject.runner.close()
    now = _Version(bench, request.candidate, request.candidate.name)
    then = _Version(bench, snapshot, revision)
    channel.emit(Started(len(bench.cases), bench.subject.loaded.ran_on, VERSIONS))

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
                channel.emit(Cell(case, left_out={now.name: str(reason)}))
        take_turns(cases, _ROUNDS)
        # Among many cells, one looks slower by chance. It must still, after twice as many more.
        cells = [_cell(staged.case, now, then) for staged in cases]
        doubtful = [s for s, cell in zip(cases, cells) if cell.is_slowdown or cell.is_noisy]
        take_turns(doubtful, 2 * _ROUNDS)
        for staged in cases:
            channel.emit(_cell(staged.case, now, then))
