"""A check, of one process or of several ranks. Its findings stream to the caller as events."""

from collections import Counter
from collections.abc import Iterator

import torch

from workbench.cases.layouts import CannotAllocate, laid_out_on_meta
from workbench.cases.plan import in_other_modes
from workbench.core.case import GPU_MODES, TRACED_MODES, Case
from workbench.core.errors import CouldNotRun
from workbench.core.reports.check import Cause, Failure, Finished, Started
from workbench.devices.device import VERSIONS
from workbench.fakegpu.context import Context
from workbench.jobs.check.case_runner import CaseRun, CaseRunner
from workbench.jobs.check.consistency import consistency
from workbench.jobs.check.diagnosis import diagnose
from workbench.jobs.check.shrinker import Shrunk, shrink
from workbench.jobs.requests import CheckRequest
from workbench.numerics.comparison import describe_tensor

_SHOWN_ELEMENTS = 12


def run(request: CheckRequest, runner: CaseRunner) -> Finished:
    problem, device, channel = runner.problem, runner.device, runner.channel
    dtypes, is_full = request.dtypes or problem.dtypes, request.cases is None
    for dtype in dtypes:
        problem.require_dtype(dtype)
    usable = [dtype for dtype in dtypes if not device.lacks(getattr(torch, dtype))]
    if request.cases is None:
        cases = [problem.usual.changed(dtype=dtype) for dtype in dtypes if dtype not in usable]
        cases += runner.plan(usable, request.seed) if usable else []
    else:
        cases = problem.spelt_out(request.cases, dtypes, device.has_values)
    modes = [*TRACED_MODES * request.compile]
    if device.torch_device.type == "cuda" and is_full and not request.backward:
        modes += GPU_MODES
    cases += filter(problem.allows, in_other_modes(cases, usable, modes, request.backward))
    channel.emit(Started(len(cases), runner.ran_on, VERSIONS, request.restriction(problem.dtypes)))

    first, later = None, iter(cases[1:])
    for case in _with_configs(cases, device.context) if is_full else cases:
        runner.upcoming = next(later, None)
        attempt = runner.attempt(case)
        channel.emit(attempt.result, may_wait=attempt.result.status == "passed")
        if attempt.result.status == "failed":
            first = first or attempt
            if channel.needs_restart or not request.keep_going:
                break
    observations = runner.observations()
    if first and not channel.needs_restart and not request.debugging:
        return Finished(observations, _explain(runner, first))
    if first or request.layer.world_size or not (is_full and usable and device.has_values):
        return Finished(observations)
    return Finished(observations, None, *consistency(runner, usable))


def _with_configs(cases: list[Case], context: Context) -> Iterator[Case]:
    """An autotuner may pick any configuration. They take turns, and each runs in each dtype."""
    turns = Counter[str]()
    for case in cases:
        yield case.changed(config=turns[case.dtype] % context.config_count)
        turns[case.dtype] += 1
        if context.exhaustive or turns[case.dtype] == 2:
            own = (turns[case.dtype] - 1) % context.config_count
            yield from (case.changed(config=n) for n in range(context.config_count) if n != own)


def _explain(runner: CaseRunner, first: CaseRun) -> Failure:
    if race := runner.find_race(first.result):
        cause, smallest = race
        return Failure(first.result, smallest, (cause,), _shown_inputs(runner, smallest.case))
    runner.restart()
    alone = runner.attempt(first.result.case)
    if alone.result.status != "failed":
        evidence = "the case passes on a freshly loaded candidate, so it keeps state or races"
        cause = Cause("stale result", evidence)
        return Failure(first.result, first.result, (cause,), is_repeatable=False)
    try:
        shrunk = shrink(runner, alone)
        causes = diagnose(runner, alone, shrunk)
    except (CouldNotRun, CannotAllocate):
        shrunk, causes = Shrunk(alone), []
    smallest = shrunk.smallest.result
    return Failure(first.result, smallest, tuple(causes), _shown_inputs(runner, smallest.case))


def _shown_inputs(runner: CaseRunner, case: Case) -> dict[str, str]:
    inputs = runner.references.of(case).inputs
    placed = laid_out_on_meta(inputs, case.layout)
    shown = {n: "" if n in inputs.roles else repr(v)[:80] for n, v in inputs.values.items()}
    for name, tensor in inputs.tensors().items():
        shown[name] = describe_tensor(placed.values[name])
        if 0 < tensor.numel() <= _SHOWN_ELEMENTS and not tensor.is_meta:
            shown[name] += " = " + " ".join(f"{value:.6g}" for value in tensor.flatten().tolist())
    return shown
