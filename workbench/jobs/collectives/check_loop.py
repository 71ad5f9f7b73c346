"""A collective's check, as the worker runs it."""

from workbench.cases.plan import plan
from workbench.cases.recipe import Case
from workbench.checking.comparing import describe_tensor
from workbench.checking.diagnosis import diagnose
from workbench.checking.report import Failure, Finished, Started
from workbench.checking.request import CheckRequest
from workbench.checking.shrinking import shrink
from workbench.checking.trial import Attempt
from workbench.collectives.problem import AllReduceProblem
from workbench.collectives.races import find_race
from workbench.collectives.trial import FATAL, RankTrial, trial_of
from workbench.devices.device import VERSIONS, Device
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
    with trial_of(request, device, channel) as trial:
        cases, first = _cases(trial.problem, request), None
        restriction = request.restriction(trial.problem.dtypes)
        channel.emit(Started(len(cases), trial.ranks.describe(), VERSIONS, restriction))
        for case in cases:
            attempt = trial.attempt(case)
            channel.emit(attempt.result)
            if attempt.result.status == "failed":
                first = first or attempt
                if attempt.result.kind in FATAL or not request.keep_going:
                    break
        return Finished(device.observations, _explain(trial, first) if first else None)


def _explain(trial: RankTrial, first: Attempt) -> Failure:
    if first.result.kind in FATAL:
        return Failure(first.result, first.result)
    if first.result.kind in _MAY_BE_A_RACE and (race := find_race(trial, first.result)):
        causes, smallest = [race[0]], race[1]
    else:
        shrunk = shrink(trial, first)
        causes, smallest = diagnose(trial, first, shrunk), shrunk.smallest.result
    x = next(iter(trial.expectations_in_turn(smallest.case)[0].inputs.tensors().values()))
    return Failure(first.result, smallest, tuple(causes), {"x": describe_tensor(x)})
