"""Each op's definition, against one that we did not write."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close
from transformers import GPTJConfig, LlamaConfig, activations
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gptj import modeling_gptj as gptj
from transformers.models.llama import modeling_llama as llama

from layerops.dispatch.registry import OPS

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def ours(op, *args):
    return OPS[op].spec.reference(*args)


def exactly(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "layer"), [("rms_norm", llama.LlamaRMSNorm), ("gemma_rms_norm", GemmaRMSNorm)]
)
def test_rms_norms(op, layer, dtype):
    x, module = torch.randn(3, 5, 70).to(dtype), layer(70, 1e-5).to(dtype)
    module.weight.data.normal_()
    exactly(ours(op, x, module.weight, 1e-5), module(x))


def test_fused_add_rms_norm(dtype):
    x, residual = (torch.randint(-60, 60, (2, 5, 70)) / 8).to(dtype)  # Their sum is exact.
    module = llama.LlamaRMSNorm(70, 1e-5).to(dtype)
    module.weight.data.normal_()
    actual = ours("fused_add_rms_norm", x, residual, module.weight, 1e-5)
    exactly(actual, (module(x + residual), x + residual))


def test_layer_norm(dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((5, 70), 70, 70))
    assert_close(
        ours("layer_norm", x, weight, bias, 1e-3), F.layer_norm(x, [70], weight, bias, 1e-3)
    )


@pytest.mark.parametrize("op", ["gelu_new", "gelu_fast", "quick_gelu"])
def test_plain_activations(op, dtype):
    x = (3 * torch.randn(5, 70)).to(dtype)
    exactly(ours(op, x), activations.ACT2FN[op](x))


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("silu_and_mul", "silu"),
        ("gelu_and_mul", "gelu"),
        ("gelu_tanh_and_mul", "gelu_pytorch_tanh"),
    ],
)
def test_gated_activations(op, name, dtype):
    gate, up = (2 * torch.randn(2, 5, 70)).to(dtype)
    assert_close(ours(op, torch.cat([gate, up], -1)), activations.ACT2FN[name](gate) * up)


def test_neox_rotary_embedding_is_llamas(dtype):
    query, key, positions = (
        torch.randn(6, 4, 32).to(dtype),
        torch.randn(6, 2, 32).to(dtype),
        torch.randperm(6),
    )
    rotary = llama.LlamaRotaryEmbedding(LlamaConfig(hidden_size=128, num_attention_heads=4))
    cos, sin = (table[0] for table in rotary(query, torch.arange(6)[None]))
    cache = torch.cat([cos[:, :16], sin[:, :16]], -1)
    expected = llama.apply_rotary_pos_emb(query, key, cos[positions], sin[positions])
    exactly(ours("rotary_embedding", positions, query, key, cache, True), expected)


def test_interleaved_partial_rotary_embedding_is_gptjs(dtype):
    query, positions = torch.randn(6, 4, 96).to(dtype), torch.randperm(6)
    width = GPTJConfig().rotary_dim
    sin, cos = gptj.create_sinusoidal_positions(6, width).to(dtype).chunk(2, -1)
    turned = gptj.apply_rotary_pos_emb(
        query[None, ..., :width], sin[None, positions], cos[None, positions]
    )
    actual, _ = ours("rotary_embedding", positions, query, query, torch.cat([cos, sin], -1), False)
    exactly(actual, torch.cat([turned[0], query[..., width:]], -1))


def test_linear(dtype):
    layer, x = torch.nn.Linear(30, 7).to(dtype), torch.randn(4, 30).to(dtype)
    exactly(ours("linear", x, layer.weight, layer.bias), layer(x))


def test_awq_reads_what_the_format_packs(dtype):
    def packed(levels):  # From lowest to highest, a word's nibbles hold these columns.
        columns = levels.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (columns << 4 * torch.arange(8)).sum(-1).to(torch.int32)

    levels, zeros, scales = (
        torch.randint(16, (64, 24)),
        torch.randint(16, (2, 24)),
        torch.rand(2, 24).to(dtype),
    )
    weight = (levels - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)
    exactly(ours("awq_dequantize", packed(levels), scales, packed(zeros)), weight)
    x = torch.randn(3, 64).to(dtype)
    assert_close(ours("awq_gemm", x, packed(levels), scales, packed(zeros)), x @ weight)


@pytest.mark.parametrize("causal", [True, False])
def test_attention(causal, dtype):
    q, (k, v) = torch.randn(2, 6, 5, 32).to(dtype), torch.randn(2, 2, 2, 9, 32).to(dtype)
    repeated = (llama.repeat_kv(t, 3) for t in (k, v))
    expected = F.scaled_dot_product_attention(
        q, *repeated, causal_lower_right(5, 9) if causal else None, scale=0.3
    )
    slack = {"atol": 0.02, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    assert_close(ours("attention", q, k, v, causal, 0.3), expected, **slack)
