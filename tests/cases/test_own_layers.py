"""`check` with a reference and an example."""

import copy
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layerops
import workbench
from conftest import causes


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check(reference, candidate, *example, **options):
    return workbench.check(reference, candidate, example=example, target="cpu", **options)


def softmax(x, *, temperature=1.0):
    return torch.softmax(x.float() / temperature, -1).to(x.dtype)


def stable(x, *, temperature=1.0):
    grown = ((x.float() - x.float().amax(-1, keepdim=True)) / temperature).exp()
    return (grown / grown.sum(-1, keepdim=True)).to(x.dtype)


def unstable(x, *, temperature=1.0):
    grown = (x.float() / temperature).exp()
    return (grown / grown.sum(-1, keepdim=True)).to(x.dtype)


def test_dtypes_sizes_layouts_and_values_are_derived():
    report = check(softmax, stable, torch.randn(4, 10, 33), kwargs={"temperature": 0.7})
    report.assert_passed()
    cases = [result.case for result in report.results]
    assert {case.dtype for case in cases} == {"float32", "float16", "bfloat16"}
    assert {0, 70_000} <= {case["x.0"] for case in cases}
    assert "overflow" in causes(check(softmax, unstable, torch.randn(4, 33)))


def test_keyword_arguments_reach_the_candidate():
    ignores = lambda x, temperature: stable(x)  # noqa: E731
    assert not check(softmax, ignores, torch.randn(4, 33), kwargs={"temperature": 0.7})
    by_name = {"x": torch.randn(4, 33), "temperature": 2.0}
    assert workbench.check(softmax, stable, example=by_name, target="cpu")


class Norm(nn.Module):
    def __init__(self, width, uses_weight=True):
        super().__init__()
        self.weight, self.uses_weight = nn.Parameter(torch.ones(width)), uses_weight

    def forward(self, x):
        h = x.float()
        h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)
        return self.weight * h.to(x.dtype) if self.uses_weight else h.to(x.dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("backward", [False, True])
def test_modules_travel_with_their_weights(backward):
    x = torch.randn(2, 5, 64)
    check(nn.RMSNorm(64, 1e-6), Norm(64), x, backward=backward).assert_passed()
    assert not check(nn.RMSNorm(64, 1e-6), Norm(64, uses_weight=False), x, backward=backward)


def test_modules_with_other_weights_differ():
    one = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 8))
    x = torch.randn(6, 24)
    check(one, copy.deepcopy(one), x).assert_passed()
    other = copy.deepcopy(one)
    other[2].bias.data += 0.01
    assert check(one, other, x).status == "failed"


def test_a_function_may_stand_for_a_module():
    layer = nn.Linear(24, 40)
    weight, bias = layer.weight.detach(), layer.bias.detach()
    report = check(layer, lambda x: x @ weight.T + bias, torch.randn(6, 24))
    report.assert_passed()
    assert "the reference rejects it" in str(report)


def test_one_more_rounding_is_no_fault():
    def fused(x, weight, bias):
        return F.layer_norm(x, weight.shape, weight, bias)

    def rounds_first(x, weight, bias):
        return F.layer_norm(x, weight.shape) * weight + bias

    check(fused, rounds_first, torch.randn(8, 96), torch.randn(96), torch.randn(96)).assert_passed()


def test_nested_outputs():
    Moments = namedtuple("Moments", "mean peak")

    def reference(x):
        return {"twice": 2 * x, "moments": (x.mean(-1), x.amax(-1)), "nothing": None}

    def candidate(x, peak=torch.amax):
        return {"moments": Moments(x.mean(-1), peak(x, -1)), "twice": x + x}

    check(reference, candidate, torch.randn(5, 40)).assert_passed()
    report = check(reference, lambda x: candidate(x, torch.amin), torch.randn(5, 40))
    assert report.failure.first.output == "output['moments'][1]"


def quantize(x, dtype, round=torch.round, divides=True):
    most = 127 if dtype == torch.int8 else 448
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / most
    scaled = x.float() / scale if divides else x.float() * (1 / scale)
    return (round(scaled) if dtype == torch.int8 else scaled).clamp(-most, most).to(dtype), scale


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_outputs(dtype):
    x = torch.randn(16, 300)
    check(quantize, lambda x, dtype: quantize(x, dtype, divides=False), x, dtype).assert_passed()

    def truncates(x, dtype):
        levels, scale = quantize(x, dtype, round=torch.trunc)
        if dtype != torch.int8:
            levels = ((x.float() / scale).view(torch.int32) & -(1 << 20)).view(torch.float32)
        return levels.to(dtype), scale

    assert check(quantize, truncates, x, dtype).status == "failed"


def test_integer_arguments_keep_their_meaning():
    ids, table = torch.randint(50, (7,)), torch.randn(50, 16)
    report = check(
        lambda ids, table: F.embedding(ids, table), lambda ids, table: table[ids], ids, table
    )
    report.assert_passed()
    assert any("the reference rejects" in each.detail for each in report.with_status("skipped"))


def test_working_in_place_must_be_declared():
    def scale(x, factor):
        return x * factor

    def in_place(values, factor):
        values.mul_(factor)

    x = torch.randn(5, 40)
    assert check(scale, in_place, x, 3.0).failure.first.kind == "changed_input"
    check(scale, layerops.kernel(mutates="values")(in_place), x, 3.0).assert_passed()
    assert not check(scale, layerops.kernel(mutates="x")(lambda x, factor: None), x, 3.0)


def test_a_reference_may_write_its_result_to_an_argument():
    def reference(out, x):
        out.copy_(x.float().sigmoid())

    example = torch.empty(5, 40).fill_(0), torch.randn(5, 40)

    def candidate(out, x):
        out.copy_(1 / (1 + (-x.float()).exp()))

    check(reference, candidate, *example).assert_passed()
    assert not check(reference, lambda out, x: None, *example)


def test_a_reference_that_does_not_repeat_defines_nothing():
    report = check(nn.Dropout(), nn.Dropout(), torch.randn(5, 40))
    assert report.status == "could_not_run"
    assert "eval()" in report.reason


def test_a_broken_or_missing_example_is_refused():
    with pytest.raises(workbench.UsageError, match="the example does not work"):
        check(torch.mm, torch.mm, torch.ones(2, 3), torch.ones(2, 3))
    with pytest.raises(workbench.UsageError, match="example="):
        workbench.check(softmax, stable)


def sigmoid_gate(fault):
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype)

        @staticmethod
        def backward(ctx, incoming):
            z = 1.702 * ctx.saved_tensors[0].float()
            slope = z.sigmoid() * (1 + z * (1 - z.sigmoid()) * (fault != "slope"))
            return incoming.mul_(slope) if fault == "overwrites" else incoming * slope

    return lambda x: Gate.apply(x)


def test_gradients_are_held_to_the_same_tolerance():
    def judge(fault, **options):
        return workbench.check("quick_gelu", sigmoid_gate(fault), target="cpu", **options)

    judge(None, backward=True).assert_passed()
    assert judge("slope").passed
    assert judge("slope", backward=True).failure.first.output == "gradient of x"
    assert causes(judge("overwrites", backward=True)) == ["changed incoming gradient"]


def test_a_result_with_no_gradient_fails():
    report = workbench.check(
        "gelu_new", lambda x: F.gelu(x.detach(), approximate="tanh"), backward=True
    )
    assert "no gradient" in report.failure.first.detail


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
def test_an_example_of_a_newer_dtype(dtype):
    def doubled(x):
        return 2.0 * x.contiguous().view(torch.uint8)

    x = torch.randint(100, (4, 16), dtype=torch.uint8).view(dtype)
    check(doubled, lambda x: doubled(x) + 0, x).assert_passed()
    assert check(doubled, lambda x: doubled(x).clamp(max=99), x).status == "failed"


def test_an_example_that_gives_no_cases_is_refused():
    with pytest.raises(workbench.UsageError, match="x is a sparse"):
        check(lambda x: x.to_dense(), lambda x: x.to_dense(), torch.eye(4).to_sparse())
    packed = torch.ones(4, 8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with pytest.raises(workbench.UsageError, match="viewed as an integer"):
        check(lambda x: x, lambda x: x, packed)


@pytest.mark.parametrize("off_by", [0, 1, 2])
def test_integers_must_be_exact_on_a_small_case_too(off_by):
    def reference(x):
        return (x * 20).round().int()

    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    options = {"example": (x,), "cases": "float32 values=example", "target": "cpu"}
    report = workbench.check(reference, lambda x: reference(x) + off_by, **options)
    assert report.status == ("failed" if off_by else "passed")
