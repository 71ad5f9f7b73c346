"""Checks of Triton kernels on `fake:cuda` and `fake:rocm`."""

import pytest
import torch

import layerops
import workbench
from conftest import CORPUS, causes, corpus
from workbench.candidates.capture import freeze

EXAMPLE = "values=example weights=example"


def feature(name):
    return corpus("features_triton", name)


def on_gpu(op, candidate, **options):
    return workbench.check(op, candidate, **{"target": "fake:cuda"} | options)


def by_example(name, *example, **options):
    options = {"cases": EXAMPLE, "dtypes": example[0].dtype} | options
    return on_gpu(feature(f"{name}_in_torch"), feature(name), example=example, **options)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["fake:cuda", "fake:rocm"])
def test_production_passes_with_no_spills(target):
    report = on_gpu("rms_norm", "triton", target=target)
    report.assert_passed()
    assert not report.with_status("skipped")
    assert report.observations.programs > 70_000
    assert all(k.registers > 0 and k.spilled_bytes == 0 for k in report.observations.kernels)
    assert "tt.load" in report.observations.kernels[0].ir["ttir"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["one_block", "multiplies_in_half_precision"])
def test_correct_corpus_kernels_pass(name):
    on_gpu("rms_norm", corpus("right_triton", f"rms_norm__{name}")).assert_passed()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("divides_by_block", "wrong_values", "the correct one times 1.33333"),
        ("reads_past_weight", "out_of_bounds", "load of W[576]"),
        ("writes_past_output", "out_of_bounds", "store of Out[10944]"),
        ("sums_undefined_lanes", "undefined", "lanes of X"),
        ("offset_in_int32", "out_of_bounds", "load of X[-2147483648]"),
        ("stops_at_8192", "not_finite", "it passes with width=8192"),
    ],
)
def test_faulty_corpus_kernels_fail_for_their_real_reason(name, kind, words):
    report = on_gpu("rms_norm", corpus("wrong_triton", f"rms_norm__{name}"))
    assert report.failure.first.kind == kind
    assert words in str(report)


def test_a_fault_names_the_line_and_the_program():
    first = on_gpu("rms_norm", corpus("wrong_triton", "rms_norm__writes_past_output")).failure.first
    lines = (CORPUS / "wrong_triton.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "mask=None" in text)
    assert f"wrong_triton.py, line {line}" in first.detail
    assert first.program == (18, 0, 0)


def test_flash_attention_passes():
    cases = ["", "values=wide", "values=nan", "causal=False", "queries=64 keys=129 head_size=80"]
    on_gpu("attention", feature("attention"), cases=cases).assert_passed()


def test_a_product_is_tf32_unless_asked_otherwise():
    on_gpu("linear", feature("linear"), cases=["", "bias=True rows=33"]).assert_passed()
    report = on_gpu("linear", feature("linear_in_default_precision"))
    assert report.failure.first.case.dtype == "float32"
    assert "TF32" in causes(report)


def test_tf32_may_be_declared(monkeypatch):
    monkeypatch.syspath_prepend(CORPUS)

    @layerops.kernel(tf32=True)
    def declared(x, weight, bias):
        from features_triton import linear_in_default_precision

        return linear_in_default_precision(x, weight, bias)

    on_gpu("linear", declared, cases=["", "values=offset", "rows=1 outputs=1"]).assert_passed()


def test_too_much_shared_memory_fails():
    report = on_gpu("linear", feature("linear_with_huge_tiles"), cases="float32")
    assert report.failure.first.kind == "out_of_resources"
    assert "shared memory" in report.failure.first.detail


@pytest.mark.parametrize("target", ["fake:cuda:sm_80", "fake:rocm"])
def test_autotune_heuristics_helpers_and_libdevice(target):
    report = on_gpu("gelu_new", feature("gelu_new"), target=target, dtypes="float32")
    report.assert_passed()
    assert {result.case.config for result in report.results} == {0, 1}


def test_every_tuning_configuration_is_checked():
    report = on_gpu("gelu_new", feature("gelu_new_with_one_bad_config"), dtypes="float32")
    assert "config=1" in causes(report)


@pytest.mark.parametrize("how", ["atomics", "a lock"])
def test_synchronised_programs_do_not_race(how):
    by_example("sum_columns", noise(9, 20), how).assert_passed()


@pytest.mark.parametrize(
    ("how", "kind"), [("nothing", "race"), ("atomics without a mask", "out_of_bounds")]
)
def test_faulty_sums(how, kind):
    assert by_example("sum_columns", noise(9, 20), how).failure.first.kind == kind


def test_tuning_an_accumulator_with_no_reset_fails_as_on_the_device():
    report = by_example("sum_columns", noise(9, 20), "atomics", True)
    assert "times 2" in str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scans_sorts_branches_and_integer_division(dtype):
    by_example("assorted", noise(13, 32).to(dtype)).assert_passed()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_floats_round_exactly_as_torch_does(dtype):
    a, b = (200 * noise(2, 8, 1024)).to(dtype)
    report = by_example("half_arithmetic", a, b)
    report.assert_passed()
    assert report.identical_share == 1


def test_an_unclamped_quantiser_fails_and_the_report_says_why():
    report = by_example("quantize", torch.tensor([1.0, 3.0]))
    assert "is -64, not 127" in report.failure.first.detail
    assert "the chip does not clamp it" in str(report)


@pytest.mark.parametrize("how", ["descriptors", "a sum of selected lanes"])
def test_correct_copies(how):
    by_example("copy", noise(19, 40), how).assert_passed()


@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ("a maximum of undefined lanes", "undefined"),
        ("an overrun", "out_of_bounds"),
        ("a loop that changes a shape", "compile_error"),
        ("a read of the next program's row", "race"),
        ("a host tensor", "wrong_device"),
        ("a tall grid", "grid_too_large"),
    ],
)
def test_faulty_copies(how, kind):
    assert by_example("copy", noise(19, 40), how).failure.first.kind == kind


def test_one_value_written_twice_is_reported_and_passes():
    report = by_example("copy", noise(19, 40), "the same value twice")
    assert report.passed
    assert "Several programs write the same value" in str(report)


def test_what_cannot_be_emulated_has_no_verdict():
    report = by_example("copy", noise(19, 40), "assembly")
    assert report.status == "could_not_run"
    assert "inline asm" in report.reason
    assert "torch.compile" in on_gpu("rms_norm", "compiled").reason


def test_a_triton_kernel_on_the_cpu_has_no_verdict():
    report = workbench.check(
        "rms_norm", corpus("right_triton", "rms_norm__one_block"), target="cpu"
    )
    assert report.status == "could_not_run"
    assert "fake:cuda" in report.reason


def test_print_and_breakpoint_work_in_one_program(monkeypatch):
    typed = iter(["p x.sum() + 100", "n", "n", "p doubled.tolist()", "c"])
    monkeypatch.setattr("builtins.input", lambda: next(typed))
    x = torch.arange(12.0).view(3, 4)
    given = feature("copy_in_torch"), freeze(feature("talkative")), f"float32 {EXAMPLE}"
    report = workbench.debug(*given, program=1, example=(x, ""), target="fake:cuda")
    assert report.passed
    assert "program (1, 0, 0): x is [4. 5. 6. 7.] 1" in report.printed
    assert "program (0" not in report.printed
    assert "122.0" in report.printed
    assert "[8.0, 10.0, 12.0, 14.0]" in report.printed
    checked = on_gpu(*given[:2], example=(x, ""))
    assert checked.failure.first.kind == "compile_error"
