"""What only a real GPU can show. Without one, all of it is skipped."""

import pytest
import torch
from torch.testing import assert_close

import layerops
import workbench
from conftest import corpus
from layerops.dispatch.registry import OPS
from models import inputs_for, tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TARGET = "rocm" if torch.version.hip else "cuda"


def check(op, candidate, **options):
    return workbench.check(op, candidate, target=TARGET, **options)


def noise(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def peak_bytes(function, *args):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*args)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.slow
@pytest.mark.parametrize("op", [name for name, op in OPS.items() if "triton" in op.names])
def test_every_kernel_passes_in_every_mode(op):
    report = check(op, "triton")
    report.assert_passed()
    assert report.repeats
    assert {"stream", "graph"} < {result.case.mode for result in report.with_status("passed")}


@pytest.mark.parametrize("name", ["one_block", "multiplies_in_half_precision"])
def test_correct_corpus_kernels_pass(name):
    check("rms_norm", corpus("right_triton", f"rms_norm__{name}"), dtypes="bf16").assert_passed()


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("divides_by_block", "wrong_values"),
        ("reads_past_weight", "out_of_bounds"),
        ("writes_past_output", "out_of_bounds"),
        ("sums_undefined_lanes", "undefined"),
        ("offset_in_int32", "illegal_access wrong_values not_finite"),
        ("stops_at_8192", "not_finite"),
    ],
)
def test_faulty_corpus_kernels_fail(name, kinds):
    report = check("rms_norm", corpus("wrong_triton", f"rms_norm__{name}"), dtypes="bf16")
    assert report.failure.first.kind in kinds.split()


def test_a_kernel_on_the_wrong_stream_fails():
    report = check("quick_gelu", corpus("streams_triton", "uses_the_default_stream"))
    assert report.failure.first.case.mode == "stream"


def test_a_kernel_that_cannot_be_captured_is_still_checked_and_timed():
    candidate = corpus("streams_triton", "waits_for_the_device")
    report = workbench.bench("quick_gelu", candidate, target=TARGET, cases="bf16", peers="eager")
    report.assert_passed()
    assert {result.case.mode for result in report.check.with_status("skipped")} == {"graph"}


def test_an_illegal_access_costs_one_result():
    report = check("quick_gelu", corpus("streams_triton", "stores_to_a_wild_address"))
    assert report.failure.first.kind == "illegal_access"
    check("quick_gelu", "triton", cases="bf16").assert_passed()


def test_a_benchmark_has_its_peers_and_the_devices_kernels():
    report = workbench.bench("silu_and_mul", target=TARGET, cases="bf16", dtypes="bf16")
    report.assert_passed()
    [cell] = report.cells
    assert {"eager", "aten", "torch.compile"} <= {peer.name for peer in cell.peers}
    assert [step.name for step in cell.profile] == ["activation_kernel"]
    assert cell.peak_bytes > 0


def test_a_launchers_launch_is_not_used_for_another_alignment_or_dtype():
    buffer, weight = noise(4 * 64 + 1), noise(64)
    for x, scale in [
        (buffer[:-1], weight),
        (buffer[1:], weight),
        (buffer[:-1], weight.float()),
    ] * 2:
        args = x.view(4, 64), scale, 1e-6
        assert_close(layerops.rms_norm(*args), OPS["rms_norm"].spec.reference(*args))


def test_attention_neither_copies_a_cache_nor_builds_the_scores():
    cache = noise(2, 1, 20_000, 2, 64)
    k, v = cache[:, :, :16_384].transpose(2, 3)
    with layerops.use(attention="triton"):
        assert peak_bytes(layerops.attention, noise(1, 8, 1, 64), k, v, True, 0.125) < k.nbytes / 4
        q = noise(1, 8, 16_384, 64)
        assert peak_bytes(layerops.attention, q, k, v, True, 0.125) < 2 * q.nbytes


@pytest.mark.parametrize("rows", [1, 16, 300])
def test_the_quantised_product_never_builds_the_weight(rows):
    words = torch.randint(2**31, (4096 + 32, 512), device="cuda", dtype=torch.int32)
    args = noise(rows, 4096), words[:4096], noise(32, 4096), words[4096:]
    assert peak_bytes(layerops.awq_gemm, *args) < 4096 * 4096


def test_a_patched_model_on_the_gpu_says_the_same():
    model = tiny(dtype=torch.float32).cuda()
    inputs = {name: tensor.cuda() for name, tensor in inputs_for().items()}
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(**inputs, **options).logits
    with layerops.patch(model) as patch:
        assert_close(model.generate(**inputs, **options).logits, wanted, atol=1e-4, rtol=1e-4)
    assert len({op for _, op, name in patch.calls if name == "triton"}) == 5
