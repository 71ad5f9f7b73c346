"""A check, as the worker runs it. Its findings stream to the parent as events."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from workbench.cases.layouts import CannotAllocate, laid_out_on_meta
from workbench.cases.plan import in_other_modes, plan
from workbench.cases.recipe import GPU_MODES, TRACED_MODES, Case
from workbench.checking.comparing import describe_tensor
from workbench.checking.consistency import consistency
from workbench.checking.diagnosis import diagnose
from workbench.checking.report import Cause, Failure, Finished, Started
from workbench.checking.request import CheckRequest
from workbench.checking.runner import Runner
from workbench.checking.shrinking import Shrunk, shrink
from workbench.checking.subject import prepare
from workbench.checking.trial import Attempt, Trial
from workbench.devices.device import VERSIONS, Debugging, Device
from workbench.errors import CouldNotRun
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
        subject = prepare(request.layer, request.candidate, device, channel, Runner)
        trial = Trial.of(subject, channel, request.backward)
        problem = trial.problem
        dtypes = request.dtypes or problem.dtypes
        for dtype in dtypes:
            problem.require_dtype(dtype)
        usable = [dtype for dtype in dtypes if not device.lacks(getattr(torch, dtype))]
        if request.cases is None:
            cases = [problem.usual.changed(dtype=dtype) for dtype in dtypes if dtype not in usable]
            is_frugal = bool(device.target.chip) and not request.exhaustive
            if usable:
                cases += plan(problem, usable, request.seed, device.has_values, is_frugal)
        else:
            cases = problem.spelt_out(request.cases, dtypes, device.has_values)
        modes = [*TRACED_MODES * request.compile]
        if device.place.type == "cuda" and request.cases is None and not request.backward:
            modes += GPU_MODES
        cases += in_other_modes(cases, usable, modes, request.backward)
        restriction = request.restriction(problem.dtypes)
        channel.emit(Started(len(cases), subject.loaded.ran_on, VERSIONS, restriction))

        first, later = None, iter(cases[1:])
        for case in cases if request.cases is not None else self._with_configs(cases):
            trial.upcoming = next(later, None)
            attempt = trial.attempt(case)
            channel.emit(attempt.result, may_wait=attempt.result.status == "passed")
            if attempt.result.status == "failed":
                first = first or attempt
                if channel.is_spoiled or not request.keep_going:
                    break
        observations = subject.runner.call(Runner.observations)
        own = device.observations  # Of the reference.
        observations.notes += [note for note in own.notes if note not in observations.notes]
        observations.attributes += own.attributes
        if first and not channel.is_spoiled and not device.debugging:
            subject.runner.close()
            afresh = subject.loaded_in(Remote(Runner, device.target, channel), request.candidate)
            trial = Trial.of(afresh, channel, request.backward)
            return Finished(observations, failure=self._explain(trial, first))
        if first or request.cases is not None or not (usable and device.has_values):
            return Finished(observations)
        repeats, batch_invariant = consistency(trial, usable)
        return Finished(observations, repeats=repeats, batch_invariant=batch_invariant)

    def _with_configs(self, cases: list[Case]) -> Iterator[Case]:
        """An autotuner may pick any configuration. They take turns, and each runs in each dtype."""
        turns = Counter[str]()
        for case in cases:
            yield case.changed(config=turns[case.dtype] % self.device.config_count)
            turns[case.dtype] += 1
            if self.request.exhaustive or turns[case.dtype] == 2:
                own = (turns[case.dtype] - 1) % self.device.config_count
                others = (config for config in range(self.device.config_count) if config != own)
                yield from (case.changed(config=config) for config in others)

    def _explain(self, trial: Trial, first: Attempt) -> Failure:
        alone = trial.attempt(first.result.case)
        if alone.result.status != "failed":
            evidence = "the case passes on a freshly loaded candidate, so it keeps state or races"
            causes = [Cause("stale result", evidence)]
            return Failure(first.result, first.result, tuple(causes), is_repeatable=False)
        try:
            shrunk = shrink(trial, alone)
            causes = diagnose(trial, alone, shrunk)
        except (CouldNotRun, CannotAllocate):
            shrunk, causes = Shrunk(alone), []
        smallest = shrunk.smallest.result
        return Failure(first.result, smallest, tuple(causes), self._inputs(trial, smallest.case))

    def _inputs(self, trial: Trial, case: Case) -> dict[str, str]:
        inputs = trial.expectations.of(case).inputs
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
