"""Times two versions of a kernel, in the worker.

They define the same modules and torch ops, so they cannot be loaded together. They take turns
instead, each loaded afresh for each round.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from workbench.cases.maker import Inputs
from workbench.cases.recipe import Case
from workbench.checking.report import Started
from workbench.devices.device import VERSIONS, Device
from workbench.errors import CouldNotRun
from workbench.timing.job import Bench
from workbench.timing.report import Cell, Timing
from workbench.timing.request import BenchRequest
from workbench.timing.timers import side_by_side
from workbench.workers.channel import Channel

_ROUNDS = 7
_GROUP_ELEMENTS = 2**27  # Inputs are kept over the rounds, so many at a time.
Samples = dict[Case, list[float]]


def _groups(bench: Bench) -> Iterator[list[Case]]:
    group, size = list[Case](), 0
    for case in bench.cases:
        if group and size + bench.trial.problem.size(case) > _GROUP_ELEMENTS:
            yield group
            group, size = [], 0
        group.append(case)
        size += bench.trial.problem.size(case)
    yield group


class _Version:
    def __init__(self, request: BenchRequest, name: str, device: Device, channel: Channel) -> None:
        self._load = partial(Bench.of, request, device, channel)
        self.name, self.device, self.channel = name, device, channel
        self.samples: Samples = {}
        self.faults: dict[Case, str] = {}
        self.obstacles: dict[Case, str] = {}

    def time(self, inputs: dict[Case, Inputs]) -> None:
        bench = self._load()
        subject = bench.trial.subject
        for case, given in inputs.items():
            begin = partial(self.channel.begin, f"timing {self.name}", case, True)
            if case not in self.faults:
                judge = bench.judge(case, given)
                begin()
                self.obstacles[case], self.faults[case] = bench.try_candidate(
                    subject.function, given, judge
                )
            if not self.obstacles[case]:
                call = bench.call(subject.function, bench.own_inputs(given, subject.writes))
                with subject.running(), torch.no_grad():
                    timing = side_by_side({"": call}, self.device, begin)[""]
                self.samples.setdefault(case, []).append(timing.median)

    def timing(self, case: Case) -> Timing | None:
        return Timing(self.name, tuple(self.samples[case])) if case in self.samples else None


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
    now = _Version(request, request.candidate.name, device, channel)
    then = _Version(replace(request, candidate=snapshot), revision, device, channel)
    bench = Bench.of(request, device, channel)
    channel.emit(Started(len(bench.cases), device.describe(), VERSIONS))

    def take_turns(inputs: dict[Case, Inputs], rounds: int) -> None:
        for turn in range(rounds if inputs else 0):
            for version in (now, then) if turn % 2 else (then, now):
                try:
                    version.time(inputs)
                except CouldNotRun as reason:
                    raise CouldNotRun(f"at {version.name}, {reason}") from None

    for group in _groups(bench):
        channel.begin("making the inputs")
        inputs = {case: bench.inputs(case) for case in group}
        take_turns(inputs, _ROUNDS)
        # Among many cells, one looks slower by chance. It must still, after twice as many more.
        take_turns({c: inputs[c] for c in group if _cell(c, now, then).is_slowdown}, 2 * _ROUNDS)
        for case in group:
            channel.emit(_cell(case, now, then))
