"""Kernels whose verdict is known."""

import ast
import json
from functools import cache

import pytest

import workbench
from conftest import CORPUS, causes, corpus
from layerops.dispatch.registry import OPS


def kernels_in(file):
    functions = ast.parse((CORPUS / f"{file}.py").read_text()).body
    return [(file, f.name) for f in functions if isinstance(f, ast.FunctionDef) and "__" in f.name]


def check(file, name, **options):
    return workbench.check(name.partition("__")[0], corpus(file, name), target="cpu", **options)


@cache
def report_of(file, name):
    """For tests that only read it."""
    return check(file, name)


CORRECT = kernels_in("right_torch") + kernels_in("more_right")
FAULTY = kernels_in("wrong_torch") + kernels_in("more_wrong")
MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10)]
SEEDS = [0, *MORE_SEEDS]
# The kind of failure, the first cause named (none without evidence), and words of the report.
FAULTS = {
    "rms_norm__squares_in_half_precision": ("wrong_values", "overflow", "is 0, not"),
    "rms_norm__ignores_eps": ("wrong_values", "ignored eps", "eps=1e-05"),
    "rms_norm__eps_outside_root": ("wrong_values", "wrong scale", "rows=1 width=1 "),
    "rms_norm__truncates_bfloat16": ("biased", "bias toward zero", "bfloat16 rows=1 "),
    "rms_norm__overwrites_float32_input": ("changed_input", "changed input", "its input, x"),
    "rms_norm__assumes_packed_rows": ("not_finite", "ignored stride", "layout=sliced"),
    "rms_norm__reduces_second_axis": ("raised", "leading dimensions", "Dimension out of range"),
    "rms_norm__fails_on_no_rows": ("raised", "rows=0", "cannot reshape tensor of 0 elements"),
    "rms_norm__caches_by_address": ("stale_result", "stale result", "calls=2"),
    "rms_norm__drops_the_tail": ("wrong_values", "wrong tail of the row", "is 0, not"),
    "rms_norm__stops_at_65535_rows": ("wrong_values", "rows past 65535", "output[65535, 0] is 0"),
    "rms_norm__reuses_its_output": ("reused_output", "reused output", "calls=2"),
    "rms_norm__remembers_its_first_weight": ("wrong_values", "stale result", "rows=19 width=576"),
    "rms_norm__swallows_nan": ("lost_nan", "nan values", "is 0, not nan"),
    "rms_norm__clamps_instead_of_adding_eps": ("wrong_values", "ignored eps", "eps=1e-05"),
    "rms_norm__sums_in_half_precision": ("wrong_values", "wrong scale", "float16 arithmetic"),
    "rms_norm__goes_through_float16": ("wrong_values", None, "float32 rows=1 width=1 "),
    "rms_norm__ignores_the_weights_stride": ("not_finite", "ignored stride", "layout=mixed"),
    "rms_norm__ignores_the_storage_offset": ("not_finite", "assumed alignment", "=unaligned"),
    "rms_norm__rounds_away_from_zero": ("biased", "bias away from zero", "bfloat16 rows=1 "),
    "gemma_rms_norm__adds_one_in_half_precision": ("biased", "bias toward zero", "weights=small"),
    "fused_add_rms_norm__returns_old_residual": ("wrong_values", None, "output[1][0, 0] is"),
    "fused_add_rms_norm__residual_stays_float32": ("wrong_dtype", None, "output[1] is float32"),
    "fused_add_rms_norm__shares_one_stride": ("not_finite", "ignored stride", "layout=sliced"),
    "layer_norm__padding_inflates_variance": ("wrong_values", None, "rows=1 width=3 "),
    "layer_norm__variance_in_one_pass": ("wrong_values", "offset values", "values=offset"),
    "silu_and_mul__exponential_overflows": ("not_finite", "overflow", "values=wide"),
    "silu_and_mul__clamps_the_gate": ("wrong_values", "wide values", "values=wide"),
    "gelu_tanh_and_mul__uses_erf": ("wrong_values", None, "float32 rows=1 width=1\n"),
    "gelu_new__tanh_overflows": ("not_finite", "overflow", "is nan, not"),
    "gelu_new__short_constant": ("wrong_values", None, "float32 rows=1 "),
    "quick_gelu__wrong_slope": ("wrong_values", None, "float32 rows=1 width=1\n"),
    "rotary_embedding__always_neox": ("wrong_values", "ignored is_neox", "is_neox=False"),
    "rotary_embedding__zeroes_unrotated_channels":
        ("wrong_values", "wrong tail of the row", "share=0.5"),
    "rotary_embedding__assumes_positions_in_order": ("wrong_values", None, "tokens=1 "),
    "linear__sums_in_half_precision": ("wrong_values", "float16 arithmetic", "float16 rows="),
    "linear__truncates_one_row": ("biased", "bias toward zero", "bfloat16 rows=1 "),
    "awq_dequantize__zeros_in_plain_order": ("wrong_values", None, "inputs=32 outputs=8 group=32"),
    "awq_gemm__one_scale_per_tile": ("wrong_values", None, "inputs=64 outputs=8 group=32"),
    "attention__causal_from_top_left": ("wrong_values", None, "queries=1 keys=2 "),
    "attention__finite_mask_value": ("wrong_values", "opposed values", "queries=2 keys=2 "),
    "attention__tiles_the_heads": ("wrong_values", None, "kv_heads=2 group=2 queries=1 keys=1 "),
    "attention__scores_in_half_precision": ("wrong_values", "wide values", "float16 arithmetic"),
    "attention__ignores_scale": ("wrong_values", "ignored scale", "sharpness=0.25"),
}  # fmt: skip


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("file", "name"), CORRECT)
def test_correct_kernels_pass(file, name, seed):
    report = check(file, name, seed=seed) if seed else report_of(file, name)
    report.assert_passed()
    assert not report.with_status("skipped")


@pytest.mark.parametrize(("file", "name"), FAULTY)
def test_each_faulty_kernel_fails_for_its_own_cause(file, name):
    report, (kind, cause, words) = report_of(file, name), FAULTS[name]
    assert (report.status, report.failure.first.kind) == ("failed", kind)
    assert next(iter(causes(report)), None) == cause
    assert words in str(report)


@pytest.mark.parametrize("seed", MORE_SEEDS)
@pytest.mark.parametrize(("file", "name"), FAULTY)
def test_faulty_kernels_fail_with_any_seed(file, name, seed):
    """Another case may show the fault first, and in another way."""
    report = check(file, name, seed=seed)
    assert report.status == "failed"
    assert report.failure.first.kind != "raised" or FAULTS[name][0] == "raised"


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", [name for name, op in OPS.items() if op.spec.aten])
def test_torchs_own_fused_ops_pass(op, seed):
    def fused(*args):
        from layerops.dispatch.registry import OPS

        return OPS[op].spec.aten(*args)

    workbench.check(op, fused, target="cpu", seed=seed).assert_passed()


def test_a_faulty_kernel_fails_at_once_and_shrinks():
    seen = []
    name = "layer_norm__padding_inflates_variance"
    report = check("wrong_torch", name, on_result=lambda report: seen.append(len(report.results)))
    assert seen == [1]
    assert (report.failure.smallest.case["rows"], report.failure.smallest.case["width"]) == (1, 3)


def test_a_pass_says_what_it_saw():
    same = report_of("right_torch", "rms_norm__rounds_before_weight")
    assert same.identical_share > 0.99 and same.repeats and same.batch_invariant
    assert 0.5 < report_of("right_torch", "rms_norm__rounds_once").identical_share < 0.95
    assert report_of("more_right", "rms_norm__splits_few_rows").batch_invariant is False
    assert report_of("more_right", "rms_norm__sums_in_a_random_order").repeats is False
    assert "rows 0 to 70,000" in str(same)


def test_seeds_decide_the_cases():
    def cases(seed):
        return [r.case for r in check("right_torch", "quick_gelu__in_float32", seed=seed).results]

    assert cases(1) == cases(1) != cases(2)


def test_json_is_strict():
    def refuse(constant):
        raise ValueError(constant)

    report = report_of("wrong_torch", "gelu_new__tanh_overflows")
    plain = json.loads(report.to_json(), parse_constant=refuse)
    assert (plain["status"], plain["failure"]["first"]["error"]) == ("failed", "inf")
    assert not report
    with pytest.raises(AssertionError, match="overflow"):
        report.assert_passed()
