"""The `compiled` implementation, and how often it compiles."""

import pytest
import torch
from torch.testing import assert_close

import layerops
import workbench
from layerops.dispatch.registry import OPS

pytestmark = pytest.mark.external


def test_the_compiled_implementation_passes():
    workbench.check("rms_norm", "compiled", target="cpu", dtypes="bf16").assert_passed()


def test_layers_share_one_compilation_and_no_batch_size_adds_another():
    layers = [
        layerops.nn.RMSNorm(64, eps=1e-6 * (1 + n % 20), dtype=torch.float16) for n in range(1000)
    ]
    with layerops.use(rms_norm="compiled"), torch.no_grad():
        before = layerops.compilations()["rms_norm"]
        layerops.warm_up(layers[0], torch.ones(64, 64).half())
        assert layerops.compilations()["rms_norm"] == before + 2  # One row, and any more.
        for n, layer in enumerate(layers):
            with torch.inference_mode(n % 2 == 0), torch.autocast("cpu", enabled=n % 3 == 0):
                x = (1e-3 * torch.randn(n % 70 + 1, n % 5, 2, 64)).half()[:, :, n % 2]
                assert_close(
                    layer(x),
                    OPS["rms_norm"].spec.reference(x, layer.weight, layer.eps),
                    atol=0.01,
                    rtol=0.01,
                )
    assert layerops.compilations()["rms_norm"] == before + 2


def test_past_dynamos_limit_it_still_compiles():
    x, before = torch.randn(4, 8).double(), layerops.compilations()["quick_gelu"]
    with layerops.use(quick_gelu="compiled"), torch._dynamo.config.patch(recompile_limit=1):
        layerops.quick_gelu(x)
        torch.set_default_dtype(torch.float64)  # Dynamo guards on this.
        try:
            assert_close(layerops.quick_gelu(x), x * torch.sigmoid(1.702 * x))
        finally:
            torch.set_default_dtype(torch.float32)
    assert layerops.compilations()["quick_gelu"] == before + 2
