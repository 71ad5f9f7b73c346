"""A collective's check, as the worker runs it."""

from workbench.cases.plan import plan
from workbench.core.case import Case
from workbench.core.reports.check import Failure, Finished, Started
from workbench.devices.device import VERSIONS, Device
from workbench.jobs.check.case_runner import CaseRun
from workbench.jobs.check.diagnosis import diagnose
from workbench.jobs.check.shrinker import shrink
from workbench.jobs.collectives.case_runner import FATAL, RankCaseRunner, case_runner_of
from workbench.jobs.collectives.problem import AllReduceProblem
from workbench.jobs.collectives.races import find_race
from workbench.jobs.requests import CheckRequest
from workbench.numerics.comparison import describe_tensor
from workbench.workers.channel import Channel

_MAY_BE_A_RACE = ("wrong_values", "not_finite", "lost_nan", "ranks_differ")


def _cases(problem: AllReduceProblem, request: CheckRequest) -> list[Case]:
    dtypes = request.dtypes or problem.dtypes
    for dtype in dtypes:
        problem.require_dtype(dtype)
    if request.cases is not None:
        return problem.spelt_out(request.cases, dtypes, True)
    plain = plan(problem, dtypes, request.seed, True, False)
    # Large inputs go last: one that is sent in pieces makes a reused buffer look like another race.
    is_large = {case: problem.size(case) > problem.size(problem.usual) for case in plain}
    small, large = ([case for case in plain if is_large[case] == each] for each in (False, True))
    return [*small, *problem.races(dtypes, request.seed), *large]


def run(request: CheckRequest, device: Device, channel: Channel) -> Finished:
    with case_runner_of(request, device, channel) as case_runner:
        cases, first = _cases(case_runner.problem, request), None
        restriction = request.restriction(case_runner.problem.dtypes)
        channel.emit(Started(len(cases), case_runner.ranks.describe(), VERSIONS, restriction))
        for case in cases:
            attempt = case_runner.attempt(case)
            channel.emit(attempt.result)
            if attempt.result.status == "failed":
                first = first or attempt
                if attempt.result.kind in FATAL or not request.keep_going:
                    break
        return Finished(device.observations, _explain(case_runner, first) if first else None)


def _explain(case_runner: RankCaseRunner, first: CaseRun) -> Failure:
    if first.result.kind in FATAL:
        return Failure(first.result, first.result)
    if first.result.kind in _MAY_BE_A_RACE and (race := find_race(case_runner, first.result)):
        causes, smallest = [race[0]], race[1]
    else:
        shrunk = shrink(case_runner, first)
        causes, smallest = diagnose(case_runner, first, shrunk), shrunk.smallest.result
    x = next(iter(case_runner.expectations_in_turn(smallest.case)[0].inputs.tensors().values()))
    return Failure(first.result, smallest, tuple(causes), {"x": describe_tensor(x)})
