"""Which layers `patch` takes, by its selection and its swaps."""

import pytest

import layerops
from models import tiny


@pytest.mark.parametrize(
    ("selection", "wanted"),
    [
        ("none", set()),
        (["+RMSNorm", "none"], {"0 rms_norm", "1 rms_norm", "rms_norm"}),
        ("none,+LlamaMLP", {"0 silu_and_mul", "1 silu_and_mul"}),
        ("none +rms_norm -rms_norm@0", {"1 rms_norm", "rms_norm"}),
        ("none +layers.1 -linear@1 -@self_attn", {"1 rms_norm", "1 silu_and_mul"}),
        ("-0-1 -lm_head", {"rms_norm"}),
    ],
)
def test_a_selection(selection, wanted):
    sites = layerops.patch(tiny(), selection).sites
    assert {f"{''.join(filter(str.isdigit, p.layer))} {p.op}".strip() for p in sites} == wanted


@pytest.mark.parametrize(
    ("selection", "swap", "message"),
    [
        ("+rmsnorm", None, "did you mean 'RMSNorm'"),
        ("-0-1 -lm_head.", None, "did you mean 'lm_head'"),
        ("all none", None, "not from both"),
        ("+RMSNorm -rms_norm", None, "turned both on and off"),
        ("rms_norm", None, r"write \+rms_norm"),
        ("+", None, "lacks a name"),
        ("+rms_norm@7", None, "unknown layer '7'"),
        ("none", {"rms_norm": "reference"}, "would never run"),
        (None, {"rms_norm": "fast"}, "no implementation 'fast'"),
        (None, {"layers.0": "reference"}, "name one"),
    ],
)
def test_a_wrong_selection_is_refused_and_changes_nothing(selection, swap, message):
    model = tiny()
    with pytest.raises(ValueError, match=message):
        layerops.patch(model, selection, swap=swap)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_kernel_for_the_exact_gelu_is_not_given_the_tanh_one():
    assert layerops.patch(tiny("gemma"), "none +gelu_and_mul").sites
    with pytest.raises(ValueError, match="would never run"):
        layerops.patch(tiny("gemma"), swap={"gelu_and_mul": layerops.gelu_and_mul})
