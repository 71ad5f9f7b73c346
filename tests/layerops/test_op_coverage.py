"""Every op's kernels pass a check, on the CPU and on the fake GPUs."""

import pytest

import layerops
import workbench
from layerops.dispatch.registry import OPS
from op_calls import PRODUCTS, TUNED
from workbench.core.case import LAYOUTS


@pytest.mark.sweep
@pytest.mark.parametrize("op", OPS)
def test_no_op_has_a_gap_on_the_cpu(op):
    report = workbench.coverage(op, only="numba", targets="cpu")
    report.assert_passed()
    assert len(report.results) == 1


def test_the_default_dispatch_passes():
    workbench.check("rms_norm", "production", target="cpu").assert_passed()


def test_each_reference_takes_every_layout():
    cases = [f"layout={layout}" for layout in LAYOUTS]
    report = workbench.coverage(only="reference", targets="cpu", cases=cases)
    report.assert_passed()
    assert len(report.results) == len(OPS)


@pytest.mark.parametrize("op", [name for name, op in OPS.items() if op.spec.aten])
def test_torchs_own_op_agrees_with_the_reference(op):
    workbench.check(op, "aten", target="cpu", cases=[""]).assert_passed()


@pytest.mark.sweep
def test_no_op_has_a_gap_on_a_fake_gpu():
    report = workbench.coverage(only="triton", targets="fake:cuda", cases="bf16")
    report.assert_passed()
    assert len(report.results) == len(OPS)


@pytest.mark.slow
def test_no_op_has_a_gap_in_any_case_on_a_fake_gpu():
    workbench.coverage(only="triton", targets="fake:cuda").assert_passed()


@pytest.mark.slow
def test_no_op_has_a_gap_when_compiled_or_on_rocm():
    workbench.coverage(only=["compiled", "triton"], targets=["cpu", "fake:rocm"]).assert_passed()


def test_coverage_of_cases_in_one_dtype_asks_for_no_other():
    workbench.coverage("rms_norm", only="numba", targets="cpu", cases="bf16").assert_passed()


def test_an_op_tuned_for_one_device_is_a_gap(monkeypatch):
    monkeypatch.setattr(
        "workbench.api.coverage.implementations", lambda _: {"gelu_new": ("numba",)}
    )
    report = workbench.coverage(only="triton")
    assert report.status == "failed" and "no triton one" in str(report)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["fake:cuda", "fake:rocm"])
@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[pytest.mark.slow] * (op in PRODUCTS)) for op in TUNED]
)
def test_nothing_spills_at_the_timed_sizes(op, target):
    sizes = [str(workbench.Case().changed(**each)) for each in OPS[op].spec.timed]
    sizes = sizes[: 4 if op in PRODUCTS else 8]  # The emulator would take minutes for the rest.
    report = workbench.check(op, "triton", target=target, cases=sizes, dtypes="bf16")
    report.assert_passed()
    assert len(report.results) == len(sizes)
    assert {kernel.spilled_bytes for kernel in report.observations.kernels} == {0}


@pytest.mark.parametrize("position", [-1, 300])
def test_on_a_gpu_a_position_outside_the_cache_reads_nothing(position):
    def strays(positions, *rest):
        positions = positions.clone()
        positions[0] = position
        return layerops.rotary_embedding(positions, *rest)

    report = workbench.check("rotary_embedding", strays, target="fake:cuda", cases="float32")
    assert report.failure.first.kind == "not_finite"
