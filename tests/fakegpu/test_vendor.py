"""Devices that are programmed through PyTorch, and `meta`."""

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
