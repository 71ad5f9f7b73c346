"""A patched model computes what it did, and its record says what ran."""

import copy
import logging
from collections import Counter

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

import layerops
from models import inputs_for, tiny
from patched_models import assert_close, logits

LLAMA = {"rms_norm", "silu_and_mul", "rotary_embedding", "attention", "linear"}
GEMMA = {"gemma_rms_norm", "gelu_tanh_and_mul", "rotary_embedding", "attention", "linear"}
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "olmo2"), LLAMA),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), GEMMA),
    "gpt2": {"layer_norm", "gelu_new", "attention", "linear"},
    "gptj": {"layer_norm", "gelu_new", "rotary_embedding", "attention", "linear"},
    **dict.fromkeys(("llava", "qwen2_vl"), LLAMA | {"layer_norm", "quick_gelu"}),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def by_op(patch):
    calls = Counter()
    for (_, op, implementation), count in patch.calls.items():
        calls[op, implementation] += count
    return calls


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "ops"), FAMILIES.items())
def test_each_family_says_the_same_and_is_put_back_exactly(family, ops):
    model, inputs = tiny(family, torch.float32), inputs_for(family)
    wanted, weights = logits(model, inputs), model.state_dict(keep_vars=True)
    attributes = [dict(vars(module)) for module in model.modules()]
    random = torch.get_rng_state()
    with layerops.patch(model) as patch:
        assert torch.equal(torch.get_rng_state(), random)
        assert_close(logits(model, inputs), wanted)
        assert {op for op, _ in by_op(patch)} == ops
        assert {op for op, name in by_op(patch) if name == "numba"} >= ops - {"attention"}
        now = model.state_dict(keep_vars=True)
        assert list(now) == list(weights) and all(now[name] is weights[name] for name in now)
    calls = patch.calls
    assert [vars(module).keys() for module in model.modules()] == [a.keys() for a in attributes]
    assert torch.equal(logits(model, inputs), wanted) and patch.calls == calls


def test_another_model_and_a_copy_are_left_alone():
    model, other = tiny(), tiny()
    wanted, patch = logits(other), layerops.patch(model)
    assert torch.equal(logits(other), wanted) and not patch.calls
    logits(model)
    twin = copy.deepcopy(model)
    twin.model.layers[0].mlp.down_proj.weight.zero_()
    assert not torch.equal(logits(twin)[-1], logits(model)[-1])
    with pytest.raises(ValueError, match="already patched"):
        layerops.patch(model)


class CentredNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class EpsOutsideNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class ClampedMLP(modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=70)) * self.up_proj(x))


class ScaledBlock(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **options):
        return super().forward(x, **options) * 1.01


def test_what_only_looks_like_an_op_is_left_and_listed():
    model = tiny(dtype=torch.float32)
    first, second = model.model.layers
    first.input_layernorm.__class__, model.model.norm.__class__ = CentredNorm, EpsOutsideNorm
    first.mlp.__class__, second.__class__ = ClampedMLP, ScaledBlock
    wanted, patch = logits(model), layerops.patch(model)
    assert {
        "model.layers.0.input_layernorm",
        "model.norm",
        "model.layers.0.mlp",
    } <= patch.left.keys()
    assert patch.fused == []
    assert_close(logits(model), wanted)

    others = nn.Sequential(
        nn.GELU(), nn.GELU("tanh"), nn.LayerNorm(8, bias=False), nn.GroupNorm(2, 8)
    )
    assert layerops.patch(others).left.keys() == {"0", "2", "3"}


@pytest.mark.parametrize(
    "family", ["cohere", "granite", "olmo", "glm", "helium", "phi3", "gpt_neox"]
)
def test_families_that_differ_from_llama_in_small_ways_still_say_the_same(family):
    changes = {"granite": {"residual_multiplier": 0.5}, "olmo": {"clip_qkv": 1.0}}.get(family, {})
    model = tiny(family, torch.float32, **changes)
    wanted = logits(model)
    with layerops.patch(model) as patch:
        assert_close(logits(model), wanted)
        assert patch.fused == []


def test_the_record_and_the_log_say_what_ran(caplog):
    def mine(x, weight, eps):
        return layerops.rms_norm(x, weight, eps)

    model = tiny()
    patch = layerops.patch(model, swap={"rms_norm@1": mine, "SiluAndMul": "reference"})
    with caplog.at_level(logging.DEBUG, "layerops"):
        logits(model, steps=3)
    assert sorted(line.split()[0] for line in caplog.messages) == sorted(LLAMA)
    assert patch.calls["model.layers.1.input_layernorm", "rms_norm", "mine"] == 3
    assert patch.calls["model.layers.0.input_layernorm", "rms_norm", "numba"] == 3
    assert patch.calls["model.layers.0.mlp", "silu_and_mul", "reference"] == 3


def test_the_record_is_true_under_torch_compile():
    model, inputs = tiny(dtype=torch.float32), inputs_for(batch=2)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    padded = inputs | {"attention_mask": (torch.arange(40) >= torch.tensor([[0], [5]])).long()}
    wanted = [compiled(**each, use_cache=False).logits[:, -1] for each in (inputs, padded)]
    with layerops.patch(model) as patch:
        for each, result in zip((inputs, padded), wanted):
            assert_close(compiled(**each, use_cache=False).logits[:, -1], result)
    compiled(**inputs, use_cache=False)
    calls = by_op(patch)
    assert calls["rms_norm", "numba"] == 10 and calls["rotary_embedding", "numba"] == 4
    attention = {name.partition(" (")[0]: n for (op, name), n in calls.items() if op == "attention"}
    assert attention == {"aten": 2, "the model's own": 2}


@pytest.mark.parametrize(
    ("family", "changes", "options", "reason"),
    [
        ("llama", {}, {"padded": True}, "a mask"),
        ("mistral", {"sliding_window": 8}, {}, "a mask"),
        ("llama", {}, {"cache_implementation": "static"}, "a static cache"),
        ("gemma2", {"attn_logit_softcapping": 1.0}, {}, "the model's own"),
        ("llama", {"attn_implementation": "eager"}, {}, "attn_implementation"),
    ],
)
def test_attention_that_the_op_does_not_express_goes_to_the_models_own(
    family, changes, options, reason
):
    model, inputs, options = (
        tiny(family, torch.float32, **changes),
        inputs_for(batch=3),
        dict(options),
    )
    if options.pop("padded", False):
        inputs["attention_mask"][0, :7] = inputs["attention_mask"][2, :30] = 0
    wanted = logits(model, inputs, **options)
    with layerops.patch(model) as patch:
        assert_close(logits(model, inputs, **options), wanted)
    names = {name for op, name in by_op(patch) if op == "attention"}
    assert any(reason in name for name in names) and "aten" not in names


def test_gradients_and_autocast_are_the_models_own():
    def gradient(model):
        with torch.enable_grad():
            tokens = inputs_for()["input_ids"]
            return torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))

    def under_autocast(model):
        with torch.autocast("cpu"):
            return model(**inputs_for()).logits

    model = tiny(dtype=torch.float32)
    wanted = gradient(model), under_autocast(model)
    layerops.patch(model)
    assert_close(gradient(model), wanted[0])
    assert_close(gradient(torch.compile(model, backend="aot_eager")), wanted[0])
    torch.testing.assert_close(under_autocast(model), wanted[1], atol=0.1, rtol=0.1)
