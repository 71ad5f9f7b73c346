"""Devices that are programmed through PyTorch, and `meta`."""

import sys

import pytest
import torch

import workbench

FEW = {"cases": ["", "layout=sliced"]}


def gelu(x):
    return (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype)


def on(target, candidate, **options):
    return workbench.check("quick_gelu", candidate, target=target, **FEW | options)


def test_vendor_modules_import_at_any_depth_and_calls_are_listed():
    def candidate(x):
        import habana_frameworks.torch.core as htcore
        from habana_frameworks.made.up.deeply import tune
        from habana_frameworks.torch.utils.internal import is_lazy

        assert is_lazy() is False and torch.hpu.is_available() and x.device.type == "hpu"
        with tune(level=3):
            out = gelu(x.cpu().to("hpu"))
        htcore.mark_step()
        torch.hpu.synchronize()
        return out

    report = on("fake:hpu", candidate, cases=None)
    report.assert_passed()
    calls = report.observations.mocked_calls
    assert {"habana_frameworks.made.up.deeply.tune", "torch.hpu.synchronize"} <= calls.keys()
    assert "habana_frameworks.torch.core.mark_step" in str(report)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, mock: mock(x),
        lambda x, mock: gelu(x) * mock(),
        lambda x, mock: torch.add(gelu(x), mock()),
        lambda x, mock: gelu(x) if mock() else x,
        lambda x, mock: mock(x)[0],
        lambda x, mock: mock(x).to(x.dtype),
        lambda x, mock: torch.ops.hpu.fused_gelu(x),
    ],
)
def test_a_mock_that_leaks_into_a_value_is_an_error(use):
    def candidate(x):
        from habana_frameworks.torch.hpex import fused

        return use(x, fused)

    report = on("fake:hpu", candidate)
    assert report.status == "could_not_run"
    assert "is a mock" in report.reason


@pytest.mark.parametrize("kind", ["hpu", "spyre", "cuda"])
def test_host_and_device_tensors_do_not_mix(kind):
    def moves(x):
        one = torch.ones(x.shape[-1], dtype=x.dtype).to(kind) * torch.tensor(1.0)
        assert one.device == x.device and torch.zeros(2, device=x.device).cpu().is_cpu
        return gelu(x)[torch.arange(len(x))] * one

    on(f"fake:{kind}", moves).assert_passed()
    mixes = on(f"fake:{kind}", lambda x: gelu(x) * torch.ones(x.shape[-1], dtype=x.dtype))
    assert f"{kind}:0 and cpu" in mixes.failure.first.detail
    assert on(f"fake:{kind}", lambda x: gelu(x).cpu()).failure.first.kind == "wrong_device"
    assert "numpy" in on(f"fake:{kind}", lambda x: x.numpy()).failure.first.detail


def test_dtype_limits_apply():
    report = on("fake:spyre", gelu, cases=None)
    assert {result.case.dtype for result in report.with_status("passed")} == {"float16"}
    assert "has no bfloat16" in str(report)
    assert on("fake:spyre", gelu, dtypes="bf16").status == "could_not_run"
    assert "has no bfloat16" in on("fake:spyre", lambda x: x.bfloat16()).failure.first.detail
    assert "has no float64" in on("fake:hpu", lambda x: gelu(x.double())).failure.first.detail


def test_a_new_device_is_one_declaration():
    def candidate(x):
        import acme.runtime

        assert x.device.type == "acme" and acme.runtime.cores() == 8
        return gelu(x)

    answers = {"acme.runtime.cores": 8}
    acme = workbench.FakeDevice("acme", ("bfloat16",), ("float32",), ("acme",), answers)
    assert on(acme, candidate).target == "fake:acme"
    on(acme, candidate).assert_passed()


def test_a_package_can_publish_a_device(tmp_path, monkeypatch):
    (tmp_path / "npu_fake.py").write_text("import workbench\nNPU = workbench.FakeDevice('npu')\n")
    (metadata := tmp_path / "npu_fake-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: npu_fake\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[workbench.devices]\nnpu = npu_fake:NPU\n")
    monkeypatch.syspath_prepend(tmp_path)
    on("fake:npu", gelu).assert_passed()


def test_a_custom_op_for_the_gpu_is_found():
    def candidate(x):
        if not hasattr(torch.ops.tests, "gelu"):

            @torch.library.custom_op("tests::gelu", mutates_args=(), device_types="cuda")
            def op(x: torch.Tensor) -> torch.Tensor:
                assert x.is_cuda
                return gelu(x)

        return torch.ops.tests.gelu(x)

    on("fake:cuda", candidate).assert_passed()


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.cuda.Event().record(),
        lambda: torch.cuda.Stream(),
        lambda: torch.autocast("cuda").__enter__(),
    ],
)
def test_what_a_fake_device_lacks_is_no_fault(call):
    assert on("fake:cuda", lambda x: call()).status == "could_not_run"


def test_meta_checks_shapes_dtypes_and_strides_at_any_size():
    on("meta", gelu, cases=None).assert_passed()
    on("meta", gelu, cases="rows=1_000_000_000 width=100_000").assert_passed()
    assert on("meta", lambda x: x[:1]).failure.first.kind == "wrong_shape"
    assert on("meta", lambda x: x.float()).failure.first.kind == "wrong_dtype"
    assert on("meta", lambda x: x.T.contiguous().T).failure.first.kind == "wrong_strides"
    for needs_values in (lambda x: x * x.max().item(), lambda x: x.data_ptr(), lambda x: x[x > 0]):
        assert on("meta", needs_values).status == "could_not_run"


def test_fake_mode_is_only_ever_asked_for(monkeypatch):
    assert not workbench.check("quick_gelu", gelu, **FEW).target.startswith("fake")
    monkeypatch.setenv("WORKBENCH_TARGET", "fake:hpu")
    assert workbench.check("quick_gelu", gelu, **FEW).target == "fake:hpu"


@pytest.mark.parametrize("target", ["fake:cuda", "fake:hpu", "meta"])
def test_no_fake_report_has_a_time_and_this_process_is_unchanged(target):
    before = torch.cuda.is_available(), list(sys.meta_path), torch.compile
    report = workbench.bench("quick_gelu", gelu, target=target, cases="rows=4", dtypes="fp16")
    report.assert_passed()
    assert (report.first_call, report.speedup, report.cells[0].candidate) == (None, None, None)
    assert "no timings" in str(report)
    assert report.cells[0].bound == (2 * 4 * 576 * 2 / 3.35e12 if target == "fake:cuda" else None)
    assert before == (torch.cuda.is_available(), sys.meta_path, torch.compile)
    assert not hasattr(torch, "hpu") and "habana_frameworks" not in sys.modules
