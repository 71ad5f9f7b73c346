"""Runs a case on every rank, and tells a race from a fault in the arithmetic."""

import contextlib
import tempfile
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from layerops.collectives import implementations
from layerops.dispatch.hardware import hardware_name
from workbench.candidates.capture import PRODUCTION
from workbench.candidates.snapshot import Snapshot
from workbench.cases.input_factory import Inputs
from workbench.cases.layouts import same_bits
from workbench.cases.outputs import Outputs
from workbench.core.case import Case
from workbench.core.errors import Declined, KernelFault, UsageError
from workbench.core.reports.base import counted
from workbench.core.reports.check import CaseResult, Cause
from workbench.core.resources import usable_cores
from workbench.devices.device import Device
from workbench.jobs.check.case_runner import PERIOD, CaseRunner
from workbench.jobs.check.runner import CallOptions
from workbench.jobs.collectives.delay_injection import delayed
from workbench.jobs.collectives.problem import (
    SLOWED,
    STOPPED,
    AllReduceProblem,
    delays_of,
    undelayed,
)
from workbench.jobs.collectives.rank import Rank
from workbench.numerics.reference_cache import Expected
from workbench.workers import scratch
from workbench.workers.channel import Channel
from workbench.workers.ranks import Ranks

_MAY_BE_A_RACE = ("wrong_values", "not_finite", "lost_nan", "ranks_differ")
_TRIES = 2


def share_of(rank: int, case: Case, turns: Sequence[Inputs]) -> tuple[Case, list[Inputs]]:
    """Ranks need not agree on a layout, and in a `mixed` case they do not."""
    if case.layout == "mixed":
        case = case.changed(layout=("contiguous", "transposed")[rank % 2])
    tensors = ([*turn.tensors().values()][rank] for turn in turns)
    return case, [Inputs({"x": x}, {"x": "activation"}) for x in tensors]


class RankCaseRunner(CaseRunner):
    problem: AllReduceProblem

    def __init__(self, size: int, candidate: Snapshot, device: Device, channel: Channel) -> None:
        if candidate.implementation and candidate.name != PRODUCTION:
            try:
                implementations.require(candidate.name)
            except ValueError as error:
                raise UsageError(str(error)) from None
        ran_on = f"{device.describe()}, {size} ranks"
        if device.kind == "cpu":  # Each rank has its own threads, so this process's say nothing.
            cores = counted(usable_cores(), "core")
            ran_on = f"{hardware_name(device.torch_device)}, {size} ranks on {cores}"
        super().__init__(AllReduceProblem(size), device, channel, ran_on)
        self._candidate = candidate
        self._start()

    def _start(self) -> None:
        self.channel.begin("starting the ranks")
        size = self.problem.world_size
        self._ranks = ranks = Ranks(Rank, size, self.device, self.channel)
        self._folder = tempfile.TemporaryDirectory(dir=scratch.folder())
        setup = size, max(1, usable_cores() // size), f"{self._folder.name}/store"
        ranks.gather([each.start(Rank.join, at, *setup) for at, each in enumerate(ranks.remotes)])
        self.channel.begin(f"loading {self._candidate.name}", is_candidate=True)
        ranks.call(Rank.load_collective, self._candidate)

    @property
    def ranks(self) -> Ranks[Rank]:
        if not self._ranks.remotes:
            self._start()
        return self._ranks

    def restart(self) -> None:
        self._ranks.close()

    def plan(self, dtypes: Sequence[str], seed: int) -> list[Case]:
        """Large inputs go last: sent in pieces, they would disguise a reused buffer."""
        problem, plain = self.problem, super().plan(dtypes, seed)
        large = [case for case in plain if problem.size(case) > problem.size(problem.usual)]
        return [*(c for c in plain if c not in large), *problem.races(dtypes, seed), *large]

    def expect(self, case: Case) -> Expected:
        return super().expect(undelayed(case))

    def execute(
        self, case: Case, turns: Sequence[Inputs], options: CallOptions, is_spaced: bool = False
    ) -> list[list[Outputs]]:
        """With `is_spaced`, the ranks wait for each other between calls."""
        ranks, delays, results = self.ranks, delays_of(case), []
        self.channel.begin("running the candidate", case, is_candidate=True)
        for rank, remote in enumerate(ranks.remotes):
            delay = partial(delayed, delays.get(SLOWED) == rank, is_spaced)
            own = options._replace(around=options.around or delay)
            results.append(remote.start(Rank.call, *share_of(rank, case, turns), own))
        return [outputs for outputs, _ in ranks.gather(results, delays.get(STOPPED))]

    def _varies(self, probes: list[Case], is_spaced: bool) -> bool:
        """Whether one rank gives two results for one input, as the delays change."""
        firsts: dict[tuple[int, int, str], Tensor] = {}
        for probe in probes:
            turns = [turn.inputs for turn in self.expect_in_turn(probe)]
            for rank, calls in enumerate(self.execute(probe, turns, CallOptions(), is_spaced)):
                for call, outputs in enumerate(calls):
                    for name, output in outputs.items():
                        first = firsts.setdefault((rank, call % PERIOD, name), output)
                        if not same_bits(output, first):
                            return True
        return False

    def find_race(self, failure: CaseResult) -> tuple[Cause, CaseResult] | None:
        probes = self.problem.with_delays(failure.case) * (failure.kind in _MAY_BE_A_RACE)
        with contextlib.suppress(KernelFault, Declined):
            if self._varies(probes, is_spaced=True):
                cause = Cause(
                    "missing barrier", "one call's result depends on which rank is behind"
                )
            elif failure.case.calls > 1 and self._varies(probes * _TRIES, is_spaced=False):
                cause = Cause(
                    "reused buffer",
                    "results vary only when calls come back to back, so a rank writes while "
                    "another still reads; it needs a barrier between the two",
                )
            else:
                return None
            results = (self.attempt(probe).result for probe in probes * _TRIES)
            return cause, next((result for result in results if result.status == "failed"), failure)
        return None
