"""The tolerance and the comparison, on tensors whose errors are known."""

import math
from types import SimpleNamespace

import pytest
import torch

from workbench.cases.input_factory import Inputs
from workbench.core.case import Case
from workbench.numerics.comparison import compare
from workbench.numerics.reference_cache import Expected
from workbench.numerics.tolerance import PooledBias, Tolerance, largest

NAN, INF = math.nan, math.inf
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def tolerance_for(values, dtype):
    """Of a reference that rounds the exact values once."""
    fp64 = torch.as_tensor(values, dtype=torch.float64)
    return Tolerance.of(fp64.to(dtype), fp64)


def expecting(**tolerances):
    return Expected(Case(), Inputs({}, {}), tolerances)


def references(try_alternatives=lambda: None):
    return SimpleNamespace(try_alternative_references=lambda expected: try_alternatives())


def compared(output, tolerance, *try_alternatives):
    output = torch.as_tensor(output, dtype=tolerance.reference.dtype)
    return compare(Case(), {"out": output}, expecting(out=tolerance), references(*try_alternatives))


# In a row of ones the normalizer is eps + max(eps / 8, 1e-6) + 2**-23, and 2 of it pass.
@pytest.mark.parametrize(
    ("dtype", "normalizer", "most_ulps"),
    [
        (torch.float32, 2 * 2**-23 + 1e-6, 20),
        (torch.float16, 9 / 8 * 2**-10 + 2**-23 + 2**-24, 2),
        (torch.bfloat16, 9 / 8 * 2**-7 + 2**-23, 2),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_last_value_within_the_tolerance_passes_and_the_next_fails(
    dtype, normalizer, most_ulps, sign
):
    tolerance, ulp = tolerance_for([sign] * 4, dtype), torch.finfo(dtype).eps
    inside, outside = (
        compared([sign, sign, sign * (1 + ulps * ulp), sign], tolerance)
        for ulps in (most_ulps, most_ulps + 1)
    )
    assert (inside.status, inside.allowed, inside.identical) == ("passed", 2, 3)
    assert inside.error == pytest.approx(most_ulps * ulp / normalizer)
    assert (outside.status, outside.kind) == ("failed", "wrong_values")
    assert outside.detail.startswith("out[2] is") and outside.detail.endswith("1 of 4")


def test_a_less_exact_reference_allows_four_times_its_error_more():
    fp64 = torch.ones(4, dtype=torch.float64)
    tolerance = Tolerance.of(torch.tensor([1, 1, 1, 1 + 9 * 2**-7]).bfloat16(), fp64)
    assert (tolerance.error, tolerance.limit) == pytest.approx((8, 34), rel=1e-4)


def test_fp8_may_not_be_one_step_off():
    tolerance = tolerance_for([1, 1], torch.float8_e4m3fn)
    assert [compared([1, x], tolerance).status for x in (1, 1.125)] == ["passed", "failed"]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_small_element_is_held_to_its_own_row(dtype):
    """Cancellation excuses an error beside large values, but not in a row of small ones."""
    tolerance, off = tolerance_for([[64, 0], [2**-6, 0]], dtype), torch.finfo(dtype).eps * 8
    assert compared([[64, off], [2**-6, 0]], tolerance).status == "passed"
    assert compared([[64, 0], [2**-6, 16 * off]], tolerance).status == "failed"


def test_a_float32_subnormal_may_be_flushed():
    tolerance = tolerance_for([1e-39, -1e-39], torch.float32)
    assert [compared([x, 0], tolerance).status for x in (0, 1e-37)] == ["passed", "failed"]


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        ([1, NAN, INF, -INF], ""),
        ([NAN, NAN, INF, -INF], "not_finite"),
        ([INF, NAN, INF, -INF], "not_finite"),
        ([1, 0, INF, -INF], "lost_nan"),
        ([1, NAN, -INF, -INF], "lost_nan"),
        ([1, NAN, INF, NAN], "lost_nan"),
        ([1.5, NAN, INF, -INF], "wrong_values"),
    ],
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_must_be_where_the_reference_has_them(dtype, output, kind):
    result = compared(output, tolerance_for([1, NAN, INF, -INF], dtype))
    assert (result.status, result.kind) == ("failed" if kind else "passed", kind)


def test_a_free_element_may_hold_anything():
    fp64 = torch.tensor([1, NAN], dtype=torch.float64)
    tolerance = Tolerance.of(fp64.float(), fp64, free=torch.tensor([False, True]))
    assert [compared([x, 7], tolerance).status for x in (1, 7)] == ["passed", "failed"]


@pytest.mark.parametrize(
    ("exact", "output", "status"),
    [
        (65_504, INF, "passed"),
        (-65_472, -INF, "passed"),
        (65_504, -INF, "failed"),
        (65_504, NAN, "failed"),
        (64_000, INF, "failed"),
    ],
)
def test_overflow_passes_only_within_the_tolerance_of_the_largest_float(exact, output, status):
    assert compared([output], tolerance_for([exact], torch.float16)).status == status


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integers_are_exact(dtype):
    most = min(torch.iinfo(dtype).max, 2**40)
    tolerance = tolerance_for([0, most], dtype)
    assert compared([0, most], tolerance).status == "passed"
    assert f"out[1] is {most - 1}, not" in compared([0, most - 1], tolerance).detail


def test_an_integer_may_be_what_an_alternative_reference_gives():
    tolerance = tolerance_for([3, 5], torch.int8)
    tolerance.alternatives.append(torch.tensor([[4, 5]], dtype=torch.int8))
    outputs = ([4, 5], [2, 5], [3, 6])
    assert [compared(out, tolerance).status for out in outputs] == ["passed", "failed", "failed"]


def test_alternative_references_run_only_for_a_finite_error_past_the_limit():
    def outcome(value):
        tolerance = tolerance_for([1, 1], torch.bfloat16)
        result = compared([1, value], tolerance, lambda: setattr(tolerance, "wider_limit", 5))
        return result.status, result.allowed

    assert outcome(1 + 2 * 2**-7) == ("passed", 2)
    assert outcome(1 + 5 * 2**-7) == ("passed", 5)
    assert outcome(1 + 6 * 2**-7) == ("failed", 5)
    assert outcome(NAN) == ("failed", 2)


def test_the_output_nearest_its_limit_is_reported():
    tolerance = tolerance_for([1], torch.bfloat16)
    ulps = {"a": 1, "b": 2, "c": 0}
    outputs = {name: torch.tensor([1 + n * 2**-7]).bfloat16() for name, n in ulps.items()}
    result = compare(Case(), outputs, expecting(**dict.fromkeys(ulps, tolerance)), references())
    assert (result.output, result.elements, result.identical) == ("b", 3, 1)


@pytest.mark.parametrize(
    ("outputs", "kind"),
    [
        ({"out": torch.ones(2, 3)}, ""),
        ({"out": torch.ones(2, 3).half()}, "wrong_dtype"),
        ({"out": torch.ones(1, 3)}, "wrong_shape"),
        ({"out": torch.ones(2, 3), "more": torch.ones(1)}, "wrong_outputs"),
        ({}, "wrong_outputs"),
    ],
)
def test_outputs_must_match_in_number_dtype_and_shape(outputs, kind):
    expected = expecting(out=tolerance_for(torch.ones(2, 3), torch.float32))
    assert compare(Case(), outputs, expected, references()).kind == kind


@pytest.mark.parametrize(
    ("carry", "words"), [(0, "biased toward zero"), (2**15, ""), (2**16 - 1, "biased away from")]
)
def test_rounding_one_way_is_within_the_tolerance_but_biased(carry, words):
    fp64 = noise(16, 256)
    tolerance = tolerance_for(fp64, torch.bfloat16)
    output = ((fp64.float().view(torch.int32) + carry) & -(2**16)).view(torch.float32).bfloat16()
    assert compared(output, tolerance).status == "passed"
    (bias := PooledBias()).add(tolerance, output)
    fault = bias.fault(tolerance.bias_limit)
    assert words in fault and bool(fault) == bool(words)


def pooled(*calls):
    """Each call has rows of 256 ones, and gives how many ULPs each row is off."""
    bias = PooledBias()
    for ulps in calls:
        output = (1 + torch.tensor(ulps)[:, None] * 2**-7).expand(-1, 256).bfloat16()
        bias.add(tolerance_for(torch.ones(output.shape), torch.bfloat16), output)
    return bias


def test_a_bias_within_the_scatter_of_the_rows_is_no_fault():
    scattered, steady = pooled([0] * 15 + [16]), pooled([1] * 16)
    assert scattered.mean == pytest.approx(steady.mean)
    assert not scattered.fault(0.15) and "away from zero" in steady.fault(0.15)


def test_a_bias_shows_once_the_calls_have_given_enough_rows():
    assert not pooled([1] * 8, [1] * 7).fault(0.15)
    assert pooled([1] * 8, [1] * 8).fault(0.15)


@pytest.mark.parametrize(("errors", "size"), [([], 0), ([1, -3], 3), ([1, NAN], INF)])
def test_the_largest_error(errors, size):
    assert largest(torch.tensor(errors)) == size
