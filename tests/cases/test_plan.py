"""Which cases a check runs."""

from functools import cache

import pytest
import torch

from layerops.dispatch.registry import OPS
from workbench.cases.example import ExampleProblem
from workbench.cases.plan import in_other_modes, plan
from workbench.cases.problem import OpProblem
from workbench.core.case import DTYPES, LAYOUTS, TRACED_MODES, VALUES, WEIGHTS

PROBLEMS = {name: OpProblem(op) for name, op in OPS.items()}
PROBLEMS["an own layer"] = ExampleProblem(
    "layer", 0, torch.mul, torch.mul, ((torch.ones(6, 40), torch.ones(40)), {})
)
NORM = PROBLEMS["rms_norm"]
every_op = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


@cache
def planned(problem, seed=0, dtypes=DTYPES, has_values=True, quick=False):
    return plan(problem, dtypes, seed, has_values, quick)


@every_op
def test_every_edge_and_option_appears(problem):
    for name, dim in problem.dims.items():
        assert {case[name] for case in planned(problem)} >= {dim.default, *dim.edge_cases}, name
    for name, choices in problem.options.items():
        assert {case[name] for case in planned(problem)} == set(choices), name


@every_op
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_family_of_values_and_every_layout_appears_in_each_dtype(problem, dtype):
    cases = [case for case in planned(problem) if case.dtype == dtype]
    assert {case.values for case in cases} >= set(VALUES)
    assert {case.weights for case in cases} >= set(WEIGHTS)
    assert {case.layout for case in cases} >= set(LAYOUTS) - {"far_apart"}
    assert {case.calls for case in cases} == {1, 2}


@every_op
@pytest.mark.parametrize("seed", range(3))
def test_only_allowed_cases_appear_each_once_and_within_the_budget(problem, seed):
    cases = planned(problem, seed)
    assert len(set(cases)) == len(cases) < 400
    assert all(problem.complete(case) == case for case in cases)  # It raises for any other.
    sizes = [problem.size(case) for case in cases]
    assert 1_000_000 < max(sizes) < 20_000_000 and sum(sizes) < 100_000_000


@every_op
def test_a_seed_gives_the_same_cases_again_and_another_gives_other_sizes(problem):
    assert plan(problem, DTYPES, 1, True, False) == planned(problem, 1)
    one, other = ({case.settings for case in planned(problem, seed)} for seed in (1, 2))
    assert one != other


def test_the_usual_size_comes_first_and_then_the_cheapest():
    cases = planned(NORM)
    assert cases[0] == NORM.usual
    first_other = next(at for at, case in enumerate(cases) if case["rows"] != NORM.usual["rows"])
    sizes = [NORM.size(case) for case in cases[first_other:]]
    assert sizes == sorted(sizes)


def test_only_the_dtypes_asked_for_appear():
    assert {case.dtype for case in planned(NORM, dtypes=("float16",))} == {"float16"}


def test_a_quick_plan_keeps_the_longest_rows_to_one_dtype():
    quick, full = (
        {case.dtype for case in planned(NORM, quick=quick) if case["width"] > 16_384}
        for quick in (True, False)
    )
    assert len(quick) == 1 and full == set(DTYPES)


def test_with_no_values_only_shapes_vary_and_they_get_huge():
    cases = planned(NORM, has_values=False)
    assert {(case.values, case.weights, case.calls) for case in cases} == {("normal", "usual", 1)}
    assert max(map(NORM.size, cases)) > 2**32


@pytest.mark.parametrize("backward", [False, True])
def test_each_mode_gets_each_dtype_and_an_export_has_no_gradients(backward):
    cases = in_other_modes(planned(NORM), DTYPES, TRACED_MODES, backward)
    modes = [mode for mode in TRACED_MODES if not (backward and mode == "exported")]
    assert {(c.mode, c.dtype) for c in cases} == {(m, dtype) for m in modes for dtype in DTYPES}
