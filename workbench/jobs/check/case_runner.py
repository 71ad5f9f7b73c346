"""Runs the candidate on one case, and says what happened."""

import contextlib
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from workbench.cases.input_factory import Inputs
from workbench.cases.layouts import CannotAllocate
from workbench.cases.outputs import Outputs
from workbench.cases.problem import Problem
from workbench.cases.values import SPREAD
from workbench.core.case import GPU_MODES, TRACED_MODES, Case, dtype_name
from workbench.core.errors import CouldNotRun
from workbench.core.reports.check import CaseResult
from workbench.devices.device import Device
from workbench.jobs.check.loaded_kernel import LoadedKernel
from workbench.jobs.check.runner import CaseAborted, Runner, skipped
from workbench.numerics.comparison import compare, mismatch
from workbench.numerics.reference_cache import Expected, ReferenceCache, Rejected, portable
from workbench.numerics.resources import use_threads_for
from workbench.numerics.tolerance import BIAS_ELEMENTS, BIAS_ROWS, measure_bias
from workbench.workers import cache
from workbench.workers.channel import Channel
from workbench.workers.remote import Remote

_FEWEST_FOR_BIAS = 256
_QUICK_ELEMENTS = 100_000


@dataclass
class CaseRun:
    result: CaseResult
    outputs: Outputs = field(default_factory=dict)
    expected: Expected | None = None


class CaseRunner:
    def __init__(
        self,
        problem: Problem,
        device: Device,
        channel: Channel,
        runner: Remote[Runner] | None = None,
        backward: bool = False,
        tf32: bool = False,
    ) -> None:
        self.problem, self.device, self.channel = problem, device, channel
        self.runner, self.backward = runner, backward
        self.references = ReferenceCache(problem, device, backward, tf32, cache)
        self.upcoming: Case | None = None  # Whose reference may run while the candidate does.

    @classmethod
    def of(
        cls, kernel: LoadedKernel[Runner], channel: Channel, backward: bool = False
    ) -> "CaseRunner":
        tf32 = kernel.loaded.tf32
        return cls(kernel.problem, kernel.device, channel, kernel.runner, backward, tf32)

    def attempt(self, case: Case, around: AbstractContextManager[object] | None = None) -> CaseRun:
        use_threads_for(self.problem.size(case))
        try:
            expected = self.expect(case)
            attempt = self._judge(case, self.call(case, expected.inputs, around), expected)
            if attempt.result.status == "passed" and case.calls > 1:
                attempt = self._call_again(case) or attempt
            if attempt.result.status == "passed" and self.device.has_values:
                attempt.result = self._biased(case, attempt) or attempt.result
            return attempt
        except CaseAborted as ended:
            return CaseRun(ended.result(case))
        except CannotAllocate as reason:
            return CaseRun(skipped(reason).result(case))

    def expect(self, case: Case) -> Expected:
        if self.device.lacks(getattr(torch, case.dtype)):
            raise skipped(f"{self.device.target.name} has no {case.dtype}")
        if case.mode in GPU_MODES and self.device.torch_device.type != "cuda":
            raise skipped("streams and graphs need a real GPU")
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
            raise skipped(reason) from None
        if not expected.has_fp64_reference:
            self.device.observations.note(
                "The reference does not run in float64, so its own result is the expected one."
            )
        for tensor in expected.inputs.tensors().values():
            if self.device.lacks(tensor.dtype):
                raise skipped(f"{self.device.target.name} has no {dtype_name(tensor.dtype)}")
        self.device.release_memory()  # On a GPU, what the reference took is the candidate's now.
        return expected

    def call(
        self,
        case: Case,
        inputs: Inputs,
        around: AbstractContextManager[object] | None = None,
        poison: bool = True,
    ) -> Outputs:
        assert self.runner
        self.channel.begin("running the candidate", case, is_candidate=True)
        result = self.runner.start(
            Runner.call, case, portable(inputs), self.backward, around, poison
        )
        upcoming, self.upcoming = self.upcoming, None
        if upcoming and self._is_quick(upcoming) and not self.references.has(upcoming):
            self.channel.begin("running the reference", upcoming)
            with contextlib.suppress(Rejected, CannotAllocate, CouldNotRun):  # Until its turn.
                self.references.of(upcoming)
            self.channel.begin("running the candidate", case, is_candidate=True)
        outputs, self.device.context.config_count = result()
        self.channel.begin("judging the result", case)
        return outputs

    def _is_quick(self, case: Case) -> bool:
        """And on the CPU, so that it takes neither cores nor memory from the candidate for long."""
        return self.device.torch_device.type == "cpu" and self.problem.size(case) <= _QUICK_ELEMENTS

    def _judge(self, case: Case, outputs: Outputs, expected: Expected) -> CaseRun:
        if failure := mismatch(case, outputs, expected):
            return CaseRun(failure)
        if not self.device.has_values:
            return CaseRun(self._judge_strides(case, outputs, expected))
        seek = self.references.try_alternative_references
        return CaseRun(compare(case, outputs, expected, lambda: seek(expected)), outputs, expected)

    def _judge_strides(self, case: Case, outputs: Outputs, expected: Expected) -> CaseResult:
        """Callers rely on the reference's strides; a packed result is as good, for any view."""
        for name, reference in self.references.run(expected.inputs, layout=case.layout).items():
            output = outputs[name]
            differs = any(
                size > 1 and ours != theirs
                for size, ours, theirs in zip(output.shape, output.stride(), reference.stride())
            )
            is_packed_input = case.layout == "contiguous"
            if differs and output.numel() and not output.is_contiguous() and is_packed_input:
                detail = (
                    f"{name} has strides {list(output.stride())}, not {list(reference.stride())}"
                )
                return CaseResult(case, "failed", "wrong_strides", detail, name)
        return CaseResult(case, "passed")

    def _biased(self, case: Case, attempt: CaseRun) -> CaseResult | None:
        """Errors that are each allowed, but are biased."""
        result, expected = attempt.result, attempt.expected
        if case.values not in SPREAD or expected is None or result.identical == result.elements:
            return None
        if case.layout == "broadcast":  # Its rows are all one row.
            return None
        for name, tolerance in expected.tolerances.items():
            count = tolerance.reference.numel()
            if (
                tolerance.scale is None
                or tolerance.reference.itemsize > 2
                or count < _FEWEST_FOR_BIAS
            ):
                continue
            means = tolerance.errors(attempt.outputs[name]).nan_to_num(0, 0, 0).mean(1)
            if abs(means.mean()) <= tolerance.bias_limit:
                continue
            self.references.try_alternative_references(expected)
            calls = max(-(-BIAS_ROWS // len(means)), -(-BIAS_ELEMENTS // count))
            means = torch.cat([means, *(self._row_biases(case, name, n) for n in range(1, calls))])
            bias, wrong = measure_bias(means, tolerance.bias_limit)
            if wrong:
                detail = f"the errors of {name} {wrong}"
                return CaseResult(
                    case, "failed", "biased", detail, name, bias, tolerance.bias_limit
                )
        return None

    def _row_biases(self, case: Case, name: str, step: int) -> Tensor:
        expected = self.expect(case.changed(seed=case.seed + 2000 + step))
        output = self.call(case, expected.inputs)[name]
        return expected.tolerances[name].errors(output).nan_to_num(0, 0, 0).mean(1)

    def _call_again(self, case: Case) -> CaseRun | None:
        """The failure, if any, of a second call with new values in the same buffers."""
        assert self.runner
        refilled = case.changed(seed=case.seed + 1, calls=1)
        expected = self.expect(refilled)
        self.channel.begin("running the candidate", case, is_candidate=True)
        outputs = self.runner.call(
            Runner.call_again, case, portable(expected.inputs), self.backward
        )
        self.channel.begin("judging the result", case)
        if (second := self._judge(case, outputs, expected)).result.status != "failed":
            return None
        if self.attempt(refilled).result.status == "passed":
            detail = f"after its input buffers were refilled, {second.result.detail}"
            second.result = replace(second.result, kind="stale_result", detail=detail)
        return second

    def outputs_for(self, case: Case, inputs: Inputs) -> Outputs | None:
        """With no judgement, and None if there are none."""
        # Poison also selects a GPU's deterministic algorithms, which would hide that results vary.
        with contextlib.suppress(CaseAborted):
            return self.call(case, inputs, poison=self.device.torch_device.type == "cpu")
        return None
