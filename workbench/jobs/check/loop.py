"""A check, as the worker runs it. Its findings stream to the parent as events."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from workbench.cases.layouts import CannotAllocate, laid_out_on_meta
from workbench.cases.plan import in_other_modes, plan
from workbench.core.case import GPU_MODES, TRACED_MODES, Case
from workbench.core.errors import CouldNotRun
from workbench.core.reports.check import Cause, Failure, Finished, Started
from workbench.devices.device import VERSIONS, Device
from workbench.fakegpu.context import Debugging
from workbench.jobs.check.case_runner import CaseRun, CaseRunner
from workbench.jobs.check.consistency import consistency
from workbench.jobs.check.diagnosis import diagnose
from workbench.jobs.check.loaded_kernel import prepare
from workbench.jobs.check.runner import Runner
from workbench.jobs.check.shrinker import Shrunk, shrink
from workbench.jobs.requests import CheckRequest
from workbench.numerics.comparison import describe_tensor
from workbench.workers.channel import Channel
from workbench.workers.remote import Remote

_SHOWN_ELEMENTS = 12


def run(request: CheckRequest, device: Device, channel: Channel) -> Finished:
    device.start_job(
        request.exhaustive, None if request.program is None else Debugging(request.program)
    )
    return _Check(request, device, channel).run()


@dataclass
class _Check:
    request: CheckRequest
    device: Device
    channel: Channel

    def run(self) -> Finished:
        request, device, channel = self.request, self.device, self.channel
        kernel = prepare(request.layer, request.candidate, device, channel, Runner)
        case_runner = CaseRunner.of(kernel, channel, request.backward)
        problem = case_runner.problem
        dtypes = request.dtypes or problem.dtypes
        for dtype in dtypes:
            problem.require_dtype(dtype)
        usable = [dtype for dtype in dtypes if not device.lacks(getattr(torch, dtype))]
        if request.cases is None:
            cases = [problem.usual.changed(dtype=dtype) for dtype in dtypes if dtype not in usable]
            quick = bool(device.target.chip) and not request.exhaustive
            if usable:
                cases += plan(problem, usable, request.seed, device.has_values, quick)
        else:
            cases = problem.spelt_out(request.cases, dtypes, device.has_values)
        modes = [*TRACED_MODES * request.compile]
        if device.torch_device.type == "cuda" and request.cases is None and not request.backward:
            modes += GPU_MODES
        cases += in_other_modes(cases, usable, modes, request.backward)
        restriction = request.restriction(problem.dtypes)
        channel.emit(Started(len(cases), kernel.loaded.ran_on, VERSIONS, restriction))

        first, later = None, iter(cases[1:])
        for case in cases if request.cases is not None else self._with_configs(cases):
            case_runner.upcoming = next(later, None)
            attempt = case_runner.attempt(case)
            channel.emit(attempt.result, may_wait=attempt.result.status == "passed")
            if attempt.result.status == "failed":
                first = first or attempt
                if channel.needs_restart or not request.keep_going:
                    break
        observations = kernel.runner.call(Runner.observations)
        own = device.observations  # Of the reference.
        observations.notes += [note for note in own.notes if note not in observations.notes]
        observations.attributes += own.attributes
        if first and not channel.needs_restart and not device.context.debugging:
            kernel.runner.close()
            afresh = kernel.loaded_in(Remote(Runner, device.target, channel), request.candidate)
            case_runner = CaseRunner.of(afresh, channel, request.backward)
            return Finished(observations, failure=self._explain(case_runner, first))
        if first or request.cases is not None or not (usable and device.has_values):
            return Finished(observations)
        repeats, batch_invariant = consistency(case_runner, usable)
        return Finished(observations, repeats=repeats, batch_invariant=batch_invariant)

    def _with_configs(self, cases: list[Case]) -> Iterator[Case]:
        """An autotuner may pick any configuration. They take turns, and each runs in each dtype."""
        turns = Counter[str]()
        for case in cases:
            yield case.changed(config=turns[case.dtype] % self.device.context.config_count)
            turns[case.dtype] += 1
            if self.request.exhaustive or turns[case.dtype] == 2:
                own = (turns[case.dtype] - 1) % self.device.context.config_count
                others = (
                    config for config in range(self.device.context.config_count) if config != own
                )
                yield from (case.changed(config=config) for config in others)

    def _explain(self, case_runner: CaseRunner, first: CaseRun) -> Failure:
        alone = case_runner.attempt(first.result.case)
        if alone.result.status != "failed":
            evidence = "the case passes on a freshly loaded candidate, so it keeps state or races"
            causes = [Cause("stale result", evidence)]
            return Failure(first.result, first.result, tuple(causes), is_repeatable=False)
        try:
            shrunk = shrink(case_runner, alone)
            causes = diagnose(case_runner, alone, shrunk)
        except (CouldNotRun, CannotAllocate):
            shrunk, causes = Shrunk(alone), []
        smallest = shrunk.smallest.result
        return Failure(
            first.result, smallest, tuple(causes), self._inputs(case_runner, smallest.case)
        )

    def _inputs(self, case_runner: CaseRunner, case: Case) -> dict[str, str]:
        inputs = case_runner.references.of(case).inputs
        placed = laid_out_on_meta(inputs, case.layout)
        shown = {
            name: repr(value)[:80]
            for name, value in inputs.values.items()
            if name not in inputs.roles
        }
        for name, tensor in inputs.tensors().items():
            shown[name] = describe_tensor(placed.values[name])
            if 0 < tensor.numel() <= _SHOWN_ELEMENTS and not tensor.is_meta:
                shown[name] += " = " + " ".join(
                    f"{value:.6g}" for value in tensor.flatten().tolist()
                )
        return {name: shown[name] for name in inputs.values}
