"""Runs the candidate on one case, and says what happened."""

import contextlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from layerops.dispatch.limits import limits_of
from workbench.cases.layouts import CannotAllocate, PlacedInputs, place_inputs, same_bits
from workbench.cases.maker import Inputs
from workbench.cases.recipe import GPU_MODES, TRACED_MODES, Case, dtype_name
from workbench.cases.values import SPREAD
from workbench.checking.calling import Outputs, evaluate
from workbench.checking.comparing import compare, mismatch
from workbench.checking.expectations import Expectations, Expected, Rejected
from workbench.checking.report import CaseResult
from workbench.checking.rule import BIAS_ELEMENTS, BIAS_ROWS, leaning
from workbench.checking.subject import Subject
from workbench.errors import CouldNotRun, Declined, KernelFault
from workbench.tracebacks import describe
from workbench.workers.channel import Channel

_FEWEST_FOR_BIAS = 256


@dataclass
class Attempt:
    result: CaseResult
    outputs: Outputs = field(default_factory=dict)
    expected: Expected | None = None


class Ended(Exception):
    """The case is decided before any value is compared."""

    def __init__(
        self, kind: str, detail: str, program: tuple[int, ...] | None = None, output: str = ""
    ) -> None:
        self.kind, self.detail, self.program, self.output = kind, detail, program, output

    def result(self, case: Case) -> CaseResult:
        if not self.kind:
            return CaseResult(case, "skipped", detail=self.detail)
        return CaseResult(case, "failed", self.kind, self.detail, self.output, program=self.program)


def _skipped(reason: str) -> Ended:
    return Ended("", reason)


class Trial:
    def __init__(self, subject: Subject, channel: Channel, backward: bool = False) -> None:
        self.subject, self.channel, self.backward = subject, channel, backward
        self.problem, self.device = subject.problem, subject.device
        tf32 = limits_of(subject.function).tf32
        self.expectations = Expectations(self.problem, self.device, backward, tf32)

    def attempt(self, case: Case, around: AbstractContextManager[object] | None = None) -> Attempt:
        attempt = self._attempt(case, around)
        if case.layout == "far_apart":  # Its rows span gigabytes.
            self.device.release_memory()
        return attempt

    def _attempt(self, case: Case, around: AbstractContextManager[object] | None) -> Attempt:
        try:
            expected = self.expect(case)
            placed = self.place(case, expected.inputs)
            outputs = self.call(case, placed, around)
            attempt = self._judge(case, outputs, expected)
            if attempt.result.status == "passed" and self.device.has_values:
                attempt.result = self._biased(case, attempt) or attempt.result
            if attempt.result.status == "passed" and case.calls > 1:
                return self._call_again(case, placed, outputs, attempt)
            return attempt
        except Ended as ended:
            return Attempt(ended.result(case))

    def expect(self, case: Case) -> Expected:
        if self.device.lacks(getattr(torch, case.dtype)):
            raise _skipped(f"{self.device.target.name} has no {case.dtype}")
        if case.mode in GPU_MODES and self.device.place.type != "cuda":
            raise _skipped("streams and graphs need a real GPU")
        if case.mode in TRACED_MODES and self.device.target.is_fake:
            raise CouldNotRun(
                f"{self.device.target.name} cannot trace or compile; use a real target"
            )
        try:
            expected = self.expectations.of(case)
            if self.problem.is_example and case.layout != "contiguous":
                self.expectations.run(expected.inputs, layout=case.layout)
        except (Rejected, CannotAllocate) as reason:
            raise _skipped(str(reason)) from None
        if not expected.has_float64_truth:
            self.device.observations.note(
                "The reference does not run in float64, so its own result stood in for the truth."
            )
        return expected

    def place(self, case: Case, inputs: Inputs) -> PlacedInputs:
        for tensor in inputs.tensors().values():
            if self.device.lacks(tensor.dtype):
                raise _skipped(f"{self.device.target.name} has no {dtype_name(tensor.dtype)}")
        try:
            return place_inputs(inputs, case.layout, self.device.place, self._writes)
        except CannotAllocate as reason:
            raise _skipped(str(reason)) from None

    @property
    def _writes(self) -> tuple[str, ...]:
        return (*self.subject.writes, *self.problem.reference_writes)

    def call(
        self,
        case: Case,
        placed: PlacedInputs,
        around: AbstractContextManager[object] | None = None,
        poison: bool = True,
    ) -> Outputs:
        subject, device = self.subject, self.device
        self.channel.begin("running the candidate", case, is_candidate=True)
        device.config = case.config
        poison = poison and case.layout != "far_apart" and case.mode == "eager"
        audit = device.auditing() if case.mode == "eager" else nullcontext()
        try:
            with subject.running(poison), audit, around or nullcontext():
                if obstacle := subject.obstacle(placed.inputs):
                    raise Declined(obstacle)
                outputs = evaluate(
                    self.problem,
                    subject.function,
                    placed.inputs,
                    subject.writes,
                    self.backward,
                    subject.caller(case.mode),
                )
        except Declined as reason:
            raise _skipped(str(reason)) from None
        except KernelFault as fault:
            raise Ended(fault.kind, str(fault), fault.program) from None
        except SystemExit as error:
            raise Ended("exited", f"it tried to exit the process: {describe(error)}") from None
        except Exception as error:
            device.refuse_if_at_fault(error)
            if not device.is_healthy():
                self.channel.is_spoiled = True
                raise Ended("illegal_access", describe(error)) from None
            raise Ended("raised", describe(error)) from None
        self.channel.begin("judging the result", case)
        for name, part in placed.parts.items():
            if damage := part.damage(name in self._writes):
                kind = "out_of_bounds" if damage == "wrote outside" else "changed_input"
                raise Ended(kind, f"it {damage} its input, {name}")
        for name, output in outputs.items():
            if output.ndim and not device.holds(output):
                raise Ended("wrong_device", f"{name} is not on the device", output=name)
        return outputs

    def _judge(self, case: Case, outputs: Outputs, expected: Expected) -> Attempt:
        if failure := mismatch(case, outputs, expected):
            return Attempt(failure)
        if not self.device.has_values:
            return Attempt(self._judge_strides(case, outputs, expected))
        outputs = {name: output.cpu() for name, output in outputs.items()}
        seek = self.expectations.seek_second_opinions
        return Attempt(compare(case, outputs, expected, lambda: seek(expected)), outputs, expected)

    def _judge_strides(self, case: Case, outputs: Outputs, expected: Expected) -> CaseResult:
        """Callers rely on the reference's strides; a packed result is as good, for any view."""
        for name, reference in self.expectations.run(expected.inputs, layout=case.layout).items():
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

    def _biased(self, case: Case, attempt: Attempt) -> CaseResult | None:
        """Errors that are each allowed, but lean one way."""
        result, expected = attempt.result, attempt.expected
        if case.values not in SPREAD or expected is None or result.identical == result.elements:
            return None
        if case.layout == "broadcast":  # Its rows are all one row.
            return None
        for name, standard in expected.standards.items():
            count = standard.reference.numel()
            if (
                standard.scale is None
                or standard.reference.itemsize > 2
                or count < _FEWEST_FOR_BIAS
            ):
                continue
            means = standard.errors(attempt.outputs[name]).nan_to_num(0, 0, 0).mean(1)
            if abs(means.mean()) <= standard.bias_limit:
                continue
            self.expectations.seek_second_opinions(expected)
            calls = max(-(-BIAS_ROWS // len(means)), -(-BIAS_ELEMENTS // count))
            means = torch.cat([means, *(self._row_biases(case, name, n) for n in range(1, calls))])
            bias, wrong = leaning(means, standard.bias_limit)
            if wrong:
                detail = f"the errors of {name} {wrong}"
                return CaseResult(case, "failed", "biased", detail, name, bias, standard.bias_limit)
        return None

    def _row_biases(self, case: Case, name: str, step: int) -> Tensor:
        expected = self.expect(case.changed(seed=case.seed + 2000 + step))
        output = self.call(case, self.place(case, expected.inputs))[name]
        return expected.standards[name].errors(output.cpu()).nan_to_num(0, 0, 0).mean(1)

    def _call_again(
        self, case: Case, placed: PlacedInputs, earlier: Outputs, first: Attempt
    ) -> Attempt:
        """New values in the same buffers, as a server's next step brings."""
        buffers = {part.tensor.untyped_storage().data_ptr() for part in placed.parts.values()}
        earlier = {
            n: t for n, t in earlier.items() if t.untyped_storage().data_ptr() not in buffers
        }
        kept = {name: output.clone() for name, output in earlier.items()}
        refilled = case.changed(seed=case.seed + 1, calls=1)
        expected = self.expect(refilled)
        placed.refill(expected.inputs)
        second = self._judge(case, self.call(case, placed), expected)
        for name, output in earlier.items():
            if not same_bits(output, kept[name]):
                detail = f"a later call overwrote the {name} that an earlier one had returned"
                raise Ended("reused_output", detail, output=name)
        if second.result.status == "failed" and self.attempt(refilled).result.status == "passed":
            detail = f"after its input buffers were refilled, {second.result.detail}"
            second.result = replace(second.result, kind="stale_result", detail=detail)
        return second if second.result.status == "failed" else first

    def outputs_for(self, case: Case, inputs: Inputs) -> Outputs | None:
        """With no judgement, and None if there are none."""
        # Poison also selects a GPU's deterministic algorithms, which would hide that results vary.
        with contextlib.suppress(Ended):
            outputs = self.call(
                case, self.place(case, inputs), poison=self.device.place.type == "cpu"
            )
            return {name: output.to("cpu", copy=True) for name, output in outputs.items()}
        return None
