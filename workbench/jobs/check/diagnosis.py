"""What kind of fault a failure looks like. Each cause is an experiment, or a pattern, that held."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from layerops.dispatch.parameters import is_scalar
from workbench.cases.layouts import same_bits
from workbench.core.case import Case
from workbench.core.reports.check import Cause, rounded
from workbench.jobs.check.case_runner import CaseRun, CaseRunner
from workbench.jobs.check.shrinker import Shrunk
from workbench.numerics.arithmetic import EmptyIsZero
from workbench.numerics.comparison import wrong_elements
from workbench.numerics.evaluation import INCOMING
from workbench.numerics.reference_cache import Rejected
from workbench.numerics.tolerance import as_rows, largest_finite

_LARGE_VALUES = ("wide", "offset", "opposed", "outlier", "real")
_WRONG_RESULTS = ("wrong_values", "not_finite")


def diagnose(runner: CaseRunner, first: CaseRun, shrunk: Shrunk) -> list[Cause]:
    causes = list(_seen_directly(first))
    if first.result.kind in _WRONG_RESULTS:
        with contextlib.suppress(Rejected):
            causes += _Pattern(runner, first, shrunk).causes()
    return [*causes, *_needs(runner, first, shrunk)]


def _seen_directly(first: CaseRun) -> Iterator[Cause]:
    result = first.result
    if result.kind == "biased" and result.error is not None:
        way = "toward" if result.error < 0 else "away from"
        yield Cause(f"bias {way} zero", "no one error is too large, but they do not cancel")
    elif result.kind == "changed_input":
        what = "incoming gradient" if INCOMING in result.detail else "input"
        yield Cause(f"changed {what}", "its bits differ after the call, and `mutates` omits it")
    elif result.kind == "stale_result":
        yield Cause("stale result", "the same values pass in fresh buffers")
    elif result.kind == "reused_output":
        yield Cause("reused output", "the first call's result changed during the second")


@dataclass
class _Pattern:
    """Where the wrong elements lie, and what they hold."""

    runner: CaseRunner
    first: CaseRun
    shrunk: Shrunk

    def __post_init__(self) -> None:
        result, expected = self.first.result, self.first.expected
        assert expected and result.allowed is not None
        self.case, self.name, self.expected = result.case, result.output, expected
        self.tolerance, output = expected.tolerances[self.name], self.first.outputs[self.name]
        self.wrong = wrong_elements(output, self.tolerance, result.allowed)
        self.rows = as_rows(output).double()

    def causes(self) -> Iterator[Cause]:
        if self.shrunk.passes_with.keys() & {"layout", "rank", "mode"}:
            return  # Any pattern is only a symptom of reading the wrong elements.
        found = self._unwritten() or self._overflow() or self._tf32() or self._scale()
        yield from filter(None, (self._ignored_argument(), found, self._edge()))

    def _ignored_argument(self) -> Cause | None:
        problem, inputs = self.runner.problem, self.expected.inputs
        for option, choices in problem.options.items():
            for choice in [each for each in choices if each != self.case[option]][-1:]:
                other = self.case.changed(**{option: choice})
                values = problem.build(other).values if problem.allows(other) else {}
                for name in values.keys() - inputs.roles.keys():
                    ours, theirs = inputs.values[name], values[name]
                    if is_scalar(theirs) and theirs != ours and self._ignores(other, name, theirs):
                        evidence = f"the same bits come out for {ours!r} and {theirs!r}"
                        return Cause(f"ignored {name}", evidence)
        return None

    def _ignores(self, case: Case, name: str, value: Any) -> bool:
        """Its result stays the same for this value, and the reference's does not."""
        inputs, run = self.expected.inputs, self.runner.references.run
        changed = inputs.replaced({name: value})
        again = (self.runner.outputs_for(case, changed) or {}).get(self.name)
        if again is None or not same_bits(again, self.first.outputs[self.name]):
            return False
        try:
            theirs = run(changed).get(self.name)
        except Rejected:
            return False
        return theirs is None or not same_bits(theirs, run(inputs)[self.name])

    def _unwritten(self) -> Cause | None:
        if not self.rows[self.wrong].isnan().all():
            return None
        again = self.runner.attempt(self.case, around=EmptyIsZero).outputs.get(self.name)
        if again is None or as_rows(again).double()[self.wrong].isnan().any():
            return None
        return Cause("unwritten memory", "the wrong elements follow what `torch.empty` held before")

    def _overflow(self) -> Cause | None:
        if self.case.values not in _LARGE_VALUES or "values" not in self.shrunk.passes_with:
            return None
        wrong = self.rows[self.wrong]
        if (wrong.isfinite() & (wrong != 0)).double().mean() > 0.1:
            return None
        data = [n for n, role in self.expected.inputs.roles.items() if role == "activation"]
        peak = max(float(self.expected.inputs.values[name].abs().max()) for name in data)
        became = "zero" if wrong.isfinite().all() else "NaN or infinite"
        return Cause("overflow", f"results become {became} when inputs reach {peak:,.0f}")

    def _tf32(self) -> Cause | None:
        error = self.first.result.error
        if self.case.dtype != "float32" or self.tolerance.scale is None or error is None:
            return None
        in_tf32 = self.runner.references.in_tf32(self.expected)[self.name]
        theirs = largest_finite(self.tolerance.errors(in_tf32))
        if theirs <= self.tolerance.limit or not theirs / 8 <= error <= 4 * theirs:
            return None
        return Cause(
            "TF32",
            f"with products of 10 bits, the reference's normalized error is {rounded(theirs)} too; "
            'pass input_precision="ieee" to tl.dot, or declare @layerops.kernel(tf32=True)',
        )

    def _scale(self) -> Cause | None:
        fp64 = self.tolerance.fp64.double()
        if self.tolerance.scale is None or fp64.shape[1] < 8:
            return None
        factors = (self.rows * fp64).sum(1, keepdim=True) / fp64.square().sum(1, keepdim=True)
        rescaled = wrong_elements(self.rows / factors, self.tolerance, self.tolerance.limit)
        wrong_rows = self.wrong.any(1)
        if rescaled[wrong_rows].any():
            return None
        low, high = (f"{end:.6g}" for end in factors[wrong_rows].aminmax())
        factor = low if low == high else f"{low} to {high}"
        return Cause("wrong scale", f"each wrong row is the correct one times {factor}")

    def _edge(self) -> Cause | None:
        for dim, name, noun in ((0, "wrong tail of the row", "column"), (1, "rows past", "row")):
            start = int(self.wrong.any(dim).int().argmax())
            tail = self.wrong[:, start:] if dim == 0 else self.wrong[start:]
            # With more right before the tail than luck would leave.
            is_long = start >= (4 if dim == 0 else 1) and start * self.wrong.shape[dim] >= 16
            is_clear = is_long and tail.double().mean() > 0.7
            if is_clear and (dim == 0 or self.case.values in ("normal", "tiny", "wide", "offset")):
                evidence = f"it is correct before {noun} {start}, and wrong from there to the end"
                return Cause(name if dim == 0 else f"{name} {start}", evidence)
        return None


def _needs(runner: CaseRunner, first: CaseRun, shrunk: Shrunk) -> Iterator[Cause]:
    """What the failure depends on: the case passes when just that is changed."""
    case, smallest, passes = first.result.case, shrunk.smallest.result.case, shrunk.passes_with
    if "mode" in passes:
        yield Cause(f"mode={case.mode}", "the same case passes in a plain call")
        return
    if "layout" in passes:
        yield _layout(runner, case)
    if "rank" in passes:
        yield Cause("leading dimensions", f"it fails on {case.rank}-D input, and passes on 2-D")
    for name in ("values", "weights"):
        if name in passes:
            family = getattr(case, name)
            yield Cause(f"{family} {name}", f"it passes on {passes[name]} {name} of the same shape")
    for name in ("config", *runner.problem.options):
        if name in passes:
            value = case.config if name == "config" else case[name]
            yield Cause(f"{name}={value}", f"it passes with {name}={passes[name]}")
    for name, dim in runner.problem.dims.items():
        is_threshold = passes.get(name) == smallest[name] - dim.step and case[name] != dim.default
        is_size_bound = first.result.kind != "biased" and smallest[name] > dim.default
        if name in passes and (smallest[name] == 0 or (is_threshold and is_size_bound)):
            yield Cause(f"{name}={smallest[name]}", f"it passes with {name}={passes[name]}")
    is_numeric = first.result.kind in (*_WRONG_RESULTS, "biased")
    is_half = (
        torch.finfo(getattr(torch, case.dtype)).bits == 16 and "float32" in runner.problem.dtypes
    )
    if is_numeric and is_half and _passes(runner, case.changed(dtype="float32")):
        yield Cause(f"{case.dtype} arithmetic", "the same case passes in float32")


def _passes(runner: CaseRunner, case: Case) -> bool:
    return runner.attempt(case).result.status == "passed"


def _layout(runner: CaseRunner, case: Case) -> Cause:
    if case.layout in ("far_apart", "unaligned") and _passes(runner, case.changed(layout="sliced")):
        if case.layout == "far_apart":
            return Cause(
                "32-bit offset", "it fails only when rows lie 2**31 elements from the first"
            )
        return Cause("assumed alignment", "other slices pass, and one at an odd address does not")
    return Cause("ignored stride", f"the same values pass when contiguous, but not {case.layout}")
