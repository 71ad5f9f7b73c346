"""The shrinker, on a runner whose verdict is a function of the case."""

from types import SimpleNamespace

import pytest

from layerops.dispatch.registry import OPS
from workbench.cases.problem import OpProblem
from workbench.core.case import Case
from workbench.core.reports.check import CaseResult
from workbench.jobs.check.case_runner import CaseRun
from workbench.jobs.check.shrinker import shrink


class Runner:
    """`verdict(case)` is a kind of failure, True for wrong values, False, or "skipped"."""

    def __init__(self, verdict, op="rms_norm"):
        self.problem, self.verdict, self.tried = OpProblem(OPS[op]), verdict, []
        self.channel = SimpleNamespace(needs_restart=False)

    def attempt(self, case):
        self.tried.append(case)
        kind = self.verdict(case)
        if not kind or kind == "skipped":
            return CaseRun(CaseResult(case, kind or "passed"))
        return CaseRun(CaseResult(case, "failed", "wrong_values" if kind is True else kind))

    def shrunk(self, case):
        """The smallest case, and what makes the first one pass."""
        shrunk = shrink(self, self.attempt(self.problem.complete(Case.parse(case))))
        assert shrunk.smallest.result.status == "failed"
        return shrunk.smallest.result.case, shrunk.passes_with


def test_what_the_failure_does_not_need_goes():
    first = "bf16 rows=33 eps=1e-6 values=wide weights=signed layout=sliced rank=3 calls=2 config=1"
    smallest, passes_with = Runner(lambda case: True).shrunk(first)
    assert (str(smallest), passes_with) == ("bfloat16 rows=1 width=1 eps=1e-05", {})


def test_what_it_needs_stays_and_is_noted():
    runner = Runner(lambda case: case.layout == "sliced" and case["eps"] == 1e-6)
    smallest, passes_with = runner.shrunk("eps=1e-6 layout=sliced values=wide")
    assert str(smallest) == "float32 rows=1 width=1 eps=1e-06 layout=sliced"
    assert passes_with == {"layout": "contiguous", "eps": 1e-5}


@pytest.mark.parametrize("limit", [1, 3, 4, 100, 1000, 1024, 8192, 32_770])
def test_a_size_stops_just_past_the_limit(limit):
    smallest, passes_with = Runner(lambda case: case["width"] > limit).shrunk("width=32771")
    assert (smallest["width"], passes_with) == (limit + 1, {"width": limit})


def test_a_failure_on_no_rows_keeps_them():
    smallest, passes_with = Runner(lambda case: case["rows"] == 0).shrunk("rows=0")
    assert (smallest["rows"], passes_with) == (0, {"rows": 1})


@pytest.mark.parametrize(("other", "width"), [("raised", 9), ("skipped", 9), ("not_finite", 1)])
def test_it_does_not_slip_to_another_fault(other, width):
    smallest, passes_with = Runner(lambda case: case["width"] > 8 or other).shrunk("")
    assert (smallest["width"], passes_with) == (width, {})


@pytest.mark.parametrize("op", ["awq_gemm", "attention", "rotary_embedding"])
def test_it_tries_only_what_the_op_allows(op):
    runner = Runner(lambda case: True, op)
    smallest, _ = runner.shrunk("")
    assert all(runner.problem.complete(case) == case for case in runner.tried)
    assert runner.problem.size(smallest) < runner.problem.size(runner.problem.usual) / 100


def test_a_failure_that_needs_compiling_is_left_at_its_size():
    runner = Runner(lambda case: case.mode == "compiled")
    smallest, passes_with = runner.shrunk("mode=compiled")
    assert (runner.tried, passes_with) == (
        [smallest, smallest.changed(mode="eager")],
        {"mode": "eager"},
    )


def test_it_gives_up_after_sixty_attempts():
    runner = Runner(lambda case: len(runner.tried) == 1, "attention")
    sizes = "batch=100 kv_heads=10 group=10 queries=50 keys=100 head_size=96"
    unusual = "causal=False sharpness=0.25 values=wide weights=signed layout=sliced rank=3 calls=2"
    smallest, _ = runner.shrunk(f"{sizes} {unusual}")
    assert len(runner.tried) == 1 + 60 and smallest == runner.tried[0]
