"""Runs a collective on one case, on every rank, and says what happened."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from torch import Tensor

from workbench.cases.input_factory import Inputs
from workbench.cases.layouts import bits, same_bits
from workbench.cases.outputs import Outputs
from workbench.core.case import Case
from workbench.core.errors import Declined, KernelFault
from workbench.devices.device import Device
from workbench.jobs.check.case_runner import CaseRun, CaseRunner
from workbench.jobs.check.runner import CaseAborted
from workbench.jobs.collectives.problem import (
    SLOWED,
    STOPPED,
    AllReduceProblem,
    delays_of,
    undelayed,
)
from workbench.jobs.collectives.ranks import Ranks
from workbench.jobs.requests import BenchRequest, CheckRequest
from workbench.numerics.reference_cache import Expected
from workbench.numerics.resources import use_threads_for
from workbench.workers.channel import Channel

OUTPUT = "output"
PERIOD = 3  # Inputs that take turns. With two, double buffering would hide a stale read.
FATAL = ("crashed", "exited", "hung")


class RankCaseRunner(CaseRunner):
    problem: AllReduceProblem

    def __init__(self, ranks: Ranks, device: Device, channel: Channel) -> None:
        super().__init__(AllReduceProblem(ranks.size), device, channel)
        self.ranks = ranks

    def expectations_in_turn(self, case: Case) -> list[Expected]:
        turns = range(min(case.calls, PERIOD))
        return [self.expect(undelayed(case).changed(seed=case.seed + turn)) for turn in turns]

    def outputs(
        self, case: Case, turns: list[Inputs], is_spaced: bool = False
    ) -> list[list[Tensor]]:
        """By rank, then by call. With `is_spaced`, the ranks wait for each other between calls."""
        delays = delays_of(case)
        each = [
            (list(sources), case.layout, case.calls, delays.get(SLOWED) == rank, is_spaced)
            for rank, sources in enumerate(zip(*(turn.tensors().values() for turn in turns)))
        ]
        try:
            outputs = self.ranks.ask("call", each, case, delays.get(STOPPED))
        except Declined as reason:
            raise CaseAborted("", str(reason)) from None
        except KernelFault as fault:
            raise CaseAborted(fault.kind, str(fault)) from None
        self.channel.begin("judging the result", case)
        return outputs

    def call(
        self,
        case: Case,
        inputs: Inputs,
        around: AbstractContextManager[object] | None = None,
        poison: bool = True,
    ) -> Outputs:
        """The first rank's output, for experiments on a result that is already judged."""
        return {OUTPUT: self.outputs(case.changed(calls=1), [inputs])[0][0]}

    def attempt(self, case: Case, around: AbstractContextManager[object] | None = None) -> CaseRun:
        try:
            turns = self.expectations_in_turn(case)
            outputs = self.outputs(case, [turn.inputs for turn in turns])
            attempt = self._judge_calls(case, turns, outputs)
            if attempt.result.status == "passed" and case.calls == 1:
                attempt.result = self._biased(undelayed(case), attempt) or attempt.result
            return attempt
        except CaseAborted as ended:
            return CaseRun(ended.result(case))

    def _judge_calls(
        self, case: Case, turns: list[Expected], outputs: list[list[Tensor]]
    ) -> CaseRun:
        judged: dict[tuple[int, ...], CaseRun] = {}
        for call, by_rank in enumerate(zip(*outputs)):
            if (key := tuple(map(id, by_rank))) in judged:
                continue
            when = f" in call {call + 1} of {case.calls}" if case.calls > 1 else ""
            judged[key] = self._judge_ranks(case, turns[call % PERIOD], by_rank, when)
            if judged[key].result.status == "failed":
                return judged[key]
        return next(iter(judged.values()))

    def _judge_ranks(
        self, case: Case, expected: Expected, by_rank: tuple[Tensor, ...], when: str
    ) -> CaseRun:
        differing = [r for r, output in enumerate(by_rank) if not same_bits(output, by_rank[0])]
        for rank in (0, *differing):
            attempt = self._judge(case, {OUTPUT: by_rank[rank]}, expected)
            if attempt.result.status == "failed":
                detail = f"on rank {rank}{when}, {attempt.result.detail}"
                return replace(attempt, result=replace(attempt.result, detail=detail))
        if differing:
            count = int((bits(by_rank[0]) != bits(by_rank[differing[0]])).sum())
            raise CaseAborted(
                "ranks_differ",
                f"ranks 0 and {differing[0]} differ in {count:,} of {by_rank[0].numel():,} elements"
                f"{when}; each is near enough, but every rank must get the same bits",
            )
        return attempt


@contextlib.contextmanager
def case_runner_of(
    request: CheckRequest | BenchRequest, device: Device, channel: Channel
) -> Iterator[RankCaseRunner]:
    assert request.layer.world_size
    device.start_job()
    use_threads_for(0)
    ranks = Ranks(request.layer.world_size, request.candidate, request.timeout, device, channel)
    try:
        yield RankCaseRunner(ranks, device, channel)
    finally:
        ranks.stop()
