"""A layer's scalar arguments vary, within what its reference allows."""

from typing import Literal

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import layerops
import workbench
from conftest import causes
from workbench.cases.example import ExampleProblem
from workbench.cases.plan import plan
from workbench.core.case import Case

X = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))


def check(reference, candidate, *scalars, **kwargs):
    options = {"example": (X, *scalars), "kwargs": kwargs, "target": "cpu", "dtypes": "fp32"}
    return workbench.check(reference, candidate, **options)


def problem_of(reference, *scalars, **kwargs):
    return ExampleProblem("layer", 0, reference, reference, ((X, *scalars), kwargs))


def norm(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def gelu(x, *, mode):
    return F.gelu(x) if mode == "exact" else F.gelu(x, approximate="tanh")


HARD_CODED = {
    "a": (lambda x, a: a * x, lambda x, a: 0.5 * x, [0.5], {}),
    "shift": (lambda x, shift: x.roll(shift, -1), lambda x, shift: x.roll(3, -1), [3], {}),
    "flip": (lambda x, flip: -x if flip else x + 0, lambda x, flip: -x, [True], {}),
    "mode": (gelu, lambda x, mode: F.gelu(x, approximate="tanh"), [], {"mode": "tanh"}),
    "eps": (norm, lambda x, eps=1e-6: norm(x), [], {}),
    "by[1]": (lambda x, by: by[0] * x + by[1], lambda x, by: by[0] * x + 3, [(2.0, 3.0)], {}),
}


@pytest.mark.parametrize("name", HARD_CODED)
def test_a_hard_coded_scalar_fails(name):
    reference, candidate, scalars, kwargs = HARD_CODED[name]
    report = check(reference, candidate, *scalars, **kwargs)
    assert f"ignored {name}" in causes(report)
    options = {"example": (X, *scalars), "kwargs": kwargs, "target": "cpu"}
    again = workbench.check(reference, candidate, cases=str(report.failure.first.case), **options)
    assert again.failure.first.case == report.failure.first.case


def test_a_kernel_need_not_take_what_it_does_not_claim():
    def scaled(x, a, eps=1e-6, gain=1.0):
        return gain * a * norm(x, eps)

    @layerops.kernel(supports=lambda x, a: a == 0.5)
    def half(x, a, gain=1.0):
        return 0.5 * norm(x)

    report = check(scaled, half, 0.5)
    report.assert_passed()
    assert "outside its `supports`" in str(report)
    ran = [result.case for result in report.with_status("passed")]
    assert {(case["a"], case["eps"], case["gain"]) for case in ran} == {(0.5, 1e-6, 1.0)}
    with pytest.raises(workbench.UsageError, match="no keyword 'eps'"):
        workbench.check(scaled, half, example=(X, 0.5), target="cpu", cases="eps=0.1")


def test_a_kernels_own_default_is_checked():
    assert check(norm, lambda x, eps=1e-2: norm(x, eps)).status == "failed"


def rejecting(x, a):
    assert a >= 0.5
    return a * x


def named(x, act: Literal["relu", "a b, c"] = "relu"):
    return x.relu() if act == "relu" else -x


@pytest.mark.parametrize(
    ("reference", "scalars", "expected"),
    [
        (norm, [1e-5], {"eps": (1e-5, 1e-6, 1e-3)}),
        (rejecting, [0.5], {"a": (0.5, 0.75)}),
        (lambda x, p: p * x, [np.float64(0.999)], {"p": (0.999, 0.37, 0.9995)}),
        (lambda x, most: x.clamp(max=most), [127.0], {"most": (127.0, 47.0)}),
        (lambda x, base: x / torch.tensor(base).log(), [2.0], {"base": (2.0, 5.4)}),
        (lambda x, p: F.dropout(x, p), [0.0], {"p": (0.0,)}),
        (F.relu, [], {"inplace": (False,)}),
        (lambda x, width: x.sum(-1) / width, [40], {"width": (40,)}),
        (lambda x, block: torch.cat(x.split(block)), [64], {"block": (64,)}),
        (lambda x, hint, is_fast: 2 * x, [0.5, False], {"hint": (0.5,), "is_fast": (False,)}),
        (lambda x, a, on: a * x if on else x, [1.0, False], {"a": (1, 0.37), "on": (False, True)}),
        (
            lambda x, ids, count: ids.bincount(minlength=count),
            [torch.arange(7), 8],
            {"count": (8,)},
        ),
        (lambda x, k, dim=-1: x.topk(k, dim).values, [4], {"k": (4, 2), "dim": (-1, 0)}),
        (lambda x, mode: gelu(x.to("cpu"), mode=mode), ["exact"], {"mode_": ("exact",)}),
        (named, [], {"act": ("relu", "a b, c")}),
    ],
)
def test_a_scalar_takes_only_what_its_op_allows(reference, scalars, expected):
    problem = problem_of(reference, *scalars)
    assert problem.options == expected
    for case in plan(problem, ["float32"], 0, has_values=True, quick=False):
        assert problem.complete(Case.parse(str(case))) == case


def test_scalars_stay_sensible_together():
    bounds = problem_of(lambda x, low, high: x.clamp(low, high), 0.2, 0.3).variations
    assert len(bounds) > 4 and all(each["low"] < each["high"] for each in bounds)
    dropout = problem_of(lambda x, p, training: F.dropout(x, p, training), 0.0, False).variations
    assert {(each["p"], each["training"]) for each in dropout} == {(0, 0), (0.1, 0), (0, 1)}


def test_a_count_of_elements_keeps_its_tensors_sizes():
    check(lambda x, n: 2 * x, lambda x, n: (x + x).reshape(n).view(x.shape), 240).assert_passed()


def capped(x, cap: float | None = None, power=1):
    return (x if cap is None else x.clamp(max=cap)) ** power


def test_none_is_a_value_like_any_other():
    assert "ignored cap" in causes(check(capped, lambda x, cap=None: x**1))
    assert check(capped, lambda x, cap: x.clamp(max=cap), 2.0).failure.first.case["cap"] is None
    report = workbench.check(capped, lambda x, cap=None: capped(x, cap), example=X, target="cpu")
    assert "cap None, 0.7" in str(report) and "fixed: power 1" in str(report)
