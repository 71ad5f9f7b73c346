"""Tells a race from a fault in the arithmetic, by whether timing changes the result."""

import contextlib

from torch import Tensor

from workbench.cases.layouts import same_bits
from workbench.core.case import Case
from workbench.core.reports.check import CaseResult, Cause
from workbench.jobs.check.case_runner import CaseAborted
from workbench.jobs.collectives.case_runner import PERIOD, RankCaseRunner

_TRIES = 2


def _varies(case_runner: RankCaseRunner, probes: list[Case], is_spaced: bool) -> bool:
    """Whether one rank gives two results for one input, as the delays change."""
    firsts: dict[tuple[int, int], Tensor] = {}
    for probe in probes:
        turns = [turn.inputs for turn in case_runner.expectations_in_turn(probe)]
        for rank, outputs in enumerate(case_runner.outputs(probe, turns, is_spaced)):
            for call, output in enumerate(outputs):
                if not same_bits(output, firsts.setdefault((rank, call % PERIOD), output)):
                    return True
    return False


def find_race(case_runner: RankCaseRunner, failure: CaseResult) -> tuple[Cause, CaseResult] | None:
    """What kind of race it is, and a case whose delays bring it out."""
    probes = case_runner.problem.with_delays(failure.case)
    with contextlib.suppress(CaseAborted):
        if _varies(case_runner, probes, is_spaced=True):
            cause = Cause("missing barrier", "one call's result depends on which rank is behind")
        elif failure.case.calls > 1 and _varies(case_runner, probes * _TRIES, is_spaced=False):
            cause = Cause(
                "reused buffer",
                "results vary only when calls come back to back, so a rank writes while another "
                "still reads; it needs a barrier between the two",
            )
        else:
            return None
        results = (case_runner.attempt(probe).result for probe in probes * _TRIES)
        return cause, next((result for result in results if result.status == "failed"), failure)
    return None
