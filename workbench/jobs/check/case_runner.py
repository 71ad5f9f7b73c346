"""Runs the candidate on one case, and says what happened."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch

from workbench.candidates.op_ref import OpRef
from workbench.candidates.snapshot import Snapshot
from workbench.cases.input_factory import Inputs
from workbench.cases.layouts import CannotAllocate, bits, same_outputs
from workbench.cases.outputs import Outputs
from workbench.cases.plan import plan
from workbench.cases.problem import Problem
from workbench.cases.values import SPREAD
from workbench.core.case import GPU_MODES, TRACED_MODES, Case, dtype_name
from workbench.core.errors import CouldNotRun, Declined, KernelFault
from workbench.core.reports.check import CaseResult, Cause, Observations
from workbench.devices.device import Device
from workbench.jobs.check.loaded_kernel import prepare
from workbench.jobs.check.runner import CallOptions, Runner
from workbench.numerics.comparison import compare, mismatch
from workbench.numerics.reference_cache import Expected, ReferenceCache, Rejected, portable
from workbench.numerics.resources import use_threads_for
from workbench.numerics.tolerance import PooledBias
from workbench.workers import cache
from workbench.workers.channel import Channel
from workbench.workers.remote import Remote

PERIOD = 3  # Inputs that take turns. With two, double buffering would hide a stale read.
_FEWEST_FOR_BIAS, _MOST_CALLS_FOR_BIAS = 256, 16
_QUICK_ELEMENTS = 100_000


@dataclass
class CaseRun:
    result: CaseResult
    outputs: Outputs = field(default_factory=dict)
    expected: Expected | None = None


class CaseRunner(ABC):
    """Compares outputs with the reference. A subclass has the processes that run the candidate."""

    def __init__(
        self,
        problem: Problem,
        device: Device,
        channel: Channel,
        ran_on: str,
        backward: bool = False,
        tf32: bool = False,
    ) -> None:
        self.problem, self.device, self.channel, self.ran_on = problem, device, channel, ran_on
        self.references = ReferenceCache(problem, device, backward, tf32, cache)
        self.upcoming: Case | None = None  # Whose reference may run while the candidate does.

    @abstractmethod
    def execute(
        self, case: Case, turns: Sequence[Inputs], options: CallOptions
    ) -> list[list[Outputs]]:
        """The outputs by rank, and then by call. Raises KernelFault or Declined."""

    @abstractmethod
    def restart(self) -> None:
        """Loads the candidate afresh, so that it keeps nothing of earlier calls."""

    def plan(self, dtypes: Sequence[str], seed: int) -> list[Case]:
        quick = bool(self.device.target.chip) and not self.device.context.exhaustive
        return plan(self.problem, dtypes, seed, self.device.has_values, quick)

    def observations(self) -> Observations:
        return self.device.observations

    def find_race(self, failure: CaseResult) -> tuple[Cause, CaseResult] | None:
        """What kind of race between ranks it is, and a case whose delays bring it out."""
        return None

    def attempt(
        self, case: Case, around: Callable[[], AbstractContextManager[object]] | None = None
    ) -> CaseRun:
        use_threads_for(self.problem.size(case))
        try:
            turns = self.expect_in_turn(case)
            options = CallOptions(self.references.backward, around)
            by_rank = self.execute(case, [turn.inputs for turn in turns], options)
            self.channel.begin("comparing the result", case)
            run = self._compare_calls(case, turns, by_rank)
            if run.result.status == "passed" and self.device.has_values:
                run.result = self._biased(case, run) or run.result
            return run
        except KernelFault as fault:
            return CaseRun(
                CaseResult(case, "failed", fault.kind, str(fault), program=fault.program)
            )
        except (Declined, CannotAllocate) as reason:
            return CaseRun(CaseResult(case, "skipped", detail=str(reason)))

    def expect_in_turn(self, case: Case) -> list[Expected]:
        later = (case.changed(seed=case.seed + turn) for turn in range(1, min(case.calls, PERIOD)))
        return [self.expect(each) for each in (case, *later)]

    def expect(self, case: Case) -> Expected:
        if self.device.lacks(getattr(torch, case.dtype)):
            raise Declined(f"{self.device.target.name} has no {case.dtype}")
        if case.mode in GPU_MODES and self.device.torch_device.type != "cuda":
            raise Declined("streams and graphs need a real GPU")
        if case.mode in TRACED_MODES and self.device.target.is_fake:
            raise CouldNotRun(
                f"{self.device.target.name} cannot trace or compile; use a real target"
            )
        if self.problem.is_example or not self.references.has(case):
            self.channel.begin("running the reference", case)
        try:
            expected = self.references.of(case)
            if self.problem.is_example and case.layout != "contiguous":
                self.references.run(expected.inputs, layout=case.layout)
        except (Rejected, CannotAllocate) as reason:
            raise Declined(str(reason)) from None
        if not expected.has_fp64_reference:
            self.device.observations.note(
                "The reference does not run in float64, so its own result is the expected one."
            )
        for tensor in expected.inputs.tensors().values():
            if self.device.lacks(tensor.dtype):
                raise Declined(f"{self.device.target.name} has no {dtype_name(tensor.dtype)}")
        self.device.release_memory()  # On a GPU, what the reference took is the candidate's now.
        return expected

    def _compare_calls(
        self, case: Case, turns: list[Expected], by_rank: list[list[Outputs]]
    ) -> CaseRun:
        """The first call that fails, or else the first call."""
        runs: dict[tuple[int, ...], CaseRun] = {}
        for call, outputs in enumerate(zip(*by_rank)):
            if (key := tuple(map(id, outputs))) in runs:
                continue
            run = runs[key] = self._compare_ranks(case, turns[call % PERIOD], outputs)
            if run.result.status != "failed":
                continue
            if call:
                detail = f"in call {call + 1} of {case.calls}, {run.result.detail}"
                run.result = replace(run.result, detail=detail)
                alone = case.changed(seed=case.seed + call % PERIOD, calls=1)
                if len(outputs) == 1 and self.attempt(alone).result.status == "passed":
                    detail = f"after its input buffers were refilled, {detail}"
                    run.result = replace(run.result, kind="stale_result", detail=detail)
            return run
        return next(iter(runs.values()))

    def _compare_ranks(self, case: Case, expected: Expected, by_rank: Sequence[Outputs]) -> CaseRun:
        first, ranks = by_rank[0], range(1, len(by_rank))
        differing = [rank for rank in ranks if not same_outputs(by_rank[rank], first)]
        for rank in (0, *differing):
            run = self._compare(case, by_rank[rank], expected)
            if ranks and run.result.status == "failed":
                run.result = replace(run.result, detail=f"on rank {rank}, {run.result.detail}")
                return run
        if differing:
            other = by_rank[differing[0]]
            count = sum(int((bits(first[name]) != bits(other[name])).sum()) for name in first)
            raise KernelFault(
                "ranks_differ",
                f"ranks 0 and {differing[0]} differ in {count:,} of {run.result.elements:,} "
                "elements; each is near enough, but every rank must get the same bits",
            )
        return run

    def _compare(self, case: Case, outputs: Outputs, expected: Expected) -> CaseRun:
        if failure := mismatch(case, outputs, expected.outputs):
            return CaseRun(failure)
        if not self.device.has_values:
            return CaseRun(self._compare_strides(case, outputs, expected))
        return CaseRun(compare(case, outputs, expected, self.references), outputs, expected)

    def _compare_strides(self, case: Case, outputs: Outputs, expected: Expected) -> CaseResult:
        """Callers rely on the reference's strides; a contiguous result is as good."""
        for name, reference in self.references.run(expected.inputs, layout=case.layout).items():
            output = outputs[name]
            differs = any(
                size > 1 and ours != theirs
                for size, ours, theirs in zip(output.shape, output.stride(), reference.stride())
            )
            is_plain_input = case.layout == "contiguous"
            if differs and output.numel() and not output.is_contiguous() and is_plain_input:
                detail = (
                    f"{name} has strides {list(output.stride())}, not {list(reference.stride())}"
                )
                return CaseResult(case, "failed", "wrong_strides", detail, name)
        return CaseResult(case, "passed")

    def _biased(self, case: Case, run: CaseRun) -> CaseResult | None:
        """Errors that are each allowed, but do not cancel."""
        result, expected = run.result, run.expected
        if case.values not in SPREAD or expected is None or result.identical == result.elements:
            return None
        if case.layout == "broadcast":  # Its rows are all one row.
            return None
        for name, tolerance in expected.tolerances.items():
            if tolerance.reference.numel() < _FEWEST_FOR_BIAS:
                continue
            (bias := PooledBias()).add(tolerance, run.outputs[name])
            if abs(bias.mean) <= tolerance.bias_limit:
                continue
            self.references.try_alternative_references(expected)
            for seed in range(case.seed + 2001, case.seed + 2001 + _MOST_CALLS_FOR_BIAS):
                if bias.has_enough:
                    break
                other = self.expect(case.changed(seed=seed))
                bias.add(other.tolerances[name], self._call_once(case, other.inputs)[name])
            if fault := bias.fault(limit := tolerance.bias_limit):
                detail = f"the errors of {name} {fault}"
                return CaseResult(case, "failed", "biased", detail, name, bias.mean, limit)
        return None

    def _call_once(self, case: Case, inputs: Inputs, poison: bool = True) -> Outputs:
        options = CallOptions(self.references.backward, poison=poison)
        outputs = self.execute(case.changed(calls=1), [inputs], options)[0][0]
        self.channel.begin("comparing the result", case)
        return outputs

    def outputs_for(self, case: Case, inputs: Inputs) -> Outputs | None:
        """Not compared with anything, and None if there are none."""
        # Poison also selects a GPU's deterministic algorithms, which would hide that results vary.
        with contextlib.suppress(KernelFault, Declined):
            return self._call_once(case, inputs, poison=self.device.torch_device.type == "cpu")
        return None


class KernelCaseRunner(CaseRunner):
    """The candidate runs in one process."""

    def __init__(
        self, op: OpRef, candidate: Snapshot, device: Device, channel: Channel, backward: bool
    ) -> None:
        self.kernel = kernel = prepare(op, candidate, device, channel, Runner)
        loaded = kernel.loaded
        super().__init__(kernel.problem, device, channel, loaded.ran_on, backward, loaded.tf32)

    def execute(
        self, case: Case, turns: Sequence[Inputs], options: CallOptions
    ) -> list[list[Outputs]]:
        self.channel.begin("running the candidate", case, is_candidate=True)
        result = self.kernel.runner.start(Runner.call, case, [*map(portable, turns)], options)
        upcoming, self.upcoming = self.upcoming, None
        if upcoming and self._is_quick(upcoming) and not self.references.has(upcoming):
            self.channel.begin("running the reference", upcoming)
            with contextlib.suppress(Rejected, CannotAllocate, CouldNotRun):  # Until its turn.
                self.references.of(upcoming)
            self.channel.begin("running the candidate", case, is_candidate=True)
        outputs, self.device.context.config_count = result()
        return [outputs]

    def _is_quick(self, case: Case) -> bool:
        """And on the CPU, so that it takes neither cores nor memory from the candidate for long."""
        return self.device.torch_device.type == "cpu" and self.problem.size(case) <= _QUICK_ELEMENTS

    def restart(self) -> None:
        self.kernel.runner.close()
        runner = Remote(Runner, self.device.target, self.channel)
        self.kernel = self.kernel.loaded_in(runner, self.kernel.snapshot)

    def observations(self) -> Observations:
        found, references = self.kernel.runner.call(Runner.observations), self.device.observations
        found.notes += [note for note in references.notes if note not in found.notes]
        found.attributes += references.attributes
        return found
