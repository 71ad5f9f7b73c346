"""Kernels whose verdict is known."""

import ast
import json

import pytest

import workbench
from conftest import CORPUS, causes, corpus
from layerops.dispatch.registry import OPS


def kernels_in(file):
    functions = ast.parse((CORPUS / f"{file}.py").read_text()).body
    return [(file, f.name) for f in functions if isinstance(f, ast.FunctionDef) and "__" in f.name]


def check(file, name, **options):
    return workbench.check(name.partition("__")[0], corpus(file, name), target="cpu", **options)


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("file", "name"), kernels_in("right_torch") + kernels_in("more_right"))
def test_sound_kernels_pass(file, name, seed):
    report = check(file, name, seed=seed)
    report.assert_passed()
    assert not report.with_status("skipped")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("file", "name"), kernels_in("wrong_torch") + kernels_in("more_wrong"))
def test_faulty_kernels_fail(file, name, seed):
    assert check(file, name, seed=seed).status == "failed"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", [name for name, op in OPS.items() if op.spec.aten])
def test_torchs_own_fused_ops_pass(op, seed):
    def fused(*args):
        from layerops.dispatch.registry import OPS

        return OPS[op].spec.aten(*args)

    workbench.check(op, fused, target="cpu", seed=seed).assert_passed()


@pytest.mark.parametrize(
    ("file", "name", "cause"),
    [
        ("wrong_torch", "rms_norm__squares_in_half_precision", "overflow"),
        ("wrong_torch", "gelu_new__tanh_overflows", "overflow"),
        ("wrong_torch", "rms_norm__truncates_bfloat16", "bias toward zero"),
        ("wrong_torch", "rms_norm__ignores_eps", "ignored eps"),
        ("wrong_torch", "rms_norm__overwrites_float32_input", "changed input"),
        ("wrong_torch", "rms_norm__assumes_packed_rows", "ignored stride"),
        ("wrong_torch", "rms_norm__reduces_second_axis", "leading dimensions"),
        ("wrong_torch", "rms_norm__fails_on_no_rows", "rows=0"),
        ("wrong_torch", "rms_norm__caches_by_address", "stale result"),
        ("more_wrong", "rms_norm__drops_the_tail", "wrong tail of the row"),
        ("more_wrong", "rms_norm__stops_at_65535_rows", "rows past 65535"),
        ("more_wrong", "rms_norm__reuses_its_output", "reused output"),
        ("more_wrong", "rms_norm__remembers_its_first_weight", "stale result"),
        ("more_wrong", "linear__truncates_one_row", "bias toward zero"),
    ],
)
def test_the_first_cause_named_is_the_real_one(file, name, cause):
    assert causes(check(file, name))[0] == cause


@pytest.mark.parametrize(
    "name", ["quick_gelu__wrong_slope", "awq_dequantize__zeros_in_plain_order"]
)
def test_no_cause_is_claimed_without_evidence(name):
    assert causes(check("wrong_torch", name)) == []


def test_a_faulty_kernel_fails_at_once_and_shrinks():
    seen = []
    name = "layer_norm__padding_inflates_variance"
    report = check("wrong_torch", name, on_result=lambda report: seen.append(len(report.results)))
    assert seen == [1]
    assert (report.failure.smallest.case["rows"], report.failure.smallest.case["width"]) == (1, 3)


def test_a_pass_says_what_it_saw():
    same = check("right_torch", "rms_norm__rounds_before_weight")
    assert same.identical_share > 0.99 and same.repeats and same.batch_invariant
    assert 0.5 < check("right_torch", "rms_norm__rounds_once").identical_share < 0.95
    assert check("more_right", "rms_norm__splits_few_rows").batch_invariant is False
    assert check("more_right", "rms_norm__sums_in_a_random_order").repeats is False
    assert "rows 0 to 70,000" in str(same)


def test_seeds_decide_the_cases():
    def cases(seed):
        return [r.case for r in check("right_torch", "quick_gelu__in_float32", seed=seed).results]

    assert cases(1) == cases(1) != cases(2)


def test_json_is_strict():
    def refuse(constant):
        raise ValueError(constant)

    report = check("wrong_torch", "gelu_new__tanh_overflows")
    plain = json.loads(report.to_json(), parse_constant=refuse)
    assert (plain["status"], plain["failure"]["first"]["error"]) == ("failed", "inf")
    assert not report
    with pytest.raises(AssertionError, match="overflow"):
        report.assert_passed()
