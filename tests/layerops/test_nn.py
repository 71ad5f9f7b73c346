"""The ops as modules."""

import torch
from torch.testing import assert_close

import layerops
from op_calls import PRODUCTS, TUNED


def test_each_module_runs_its_op():
    nn, x = layerops.nn, torch.randn(2, 3, 16)
    with layerops.record() as calls, torch.no_grad():
        for layer in (
            nn.RMSNorm(16),
            nn.GemmaRMSNorm(16),
            nn.LayerNorm(16),
            nn.SiluAndMul(),
            nn.GeluAndMul(),
            nn.GeluAndMul("tanh"),
            nn.NewGELU(),
            nn.FastGELU(),
            nn.QuickGELU(),
        ):
            layer(x)
        nn.RMSNorm(16)(x, x)
        nn.RotaryEmbedding(8)(torch.arange(3).expand(2, 3), x, x)
    assert calls == dict.fromkeys(((op, "numba") for op in TUNED if op not in PRODUCTS), 1)


@torch.no_grad()
def test_a_norm_with_a_residual_also_gives_the_sum():
    x = torch.randn(2, 3, 16)
    assert torch.equal(layerops.nn.RMSNorm(16)(x, x)[1], 2 * x)


def test_rotary_embedding_rotates_by_position_with_heads_flat_or_apart():
    x, one = torch.randn(2, 3, 16), torch.tensor(1.0)
    layer = layerops.nn.RotaryEmbedding(8, 4)
    query, key = layer(torch.arange(3).expand(2, 3), x, x.unflatten(2, (2, 8)))
    assert torch.equal(query, key.flatten(2)) and torch.equal(query[:, 0], x[:, 0])
    assert_close(query[0, 1, 0], x[0, 1, 0] * one.cos() - x[0, 1, 2] * one.sin())


def test_the_rotary_cache_stays_out_of_a_checkpoint():
    assert not layerops.nn.RotaryEmbedding(8).state_dict()
