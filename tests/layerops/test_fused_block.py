"""A decoder block that runs as one sequence of launches must act as its layers do."""

import pytest
import torch
from torch import nn

import layerops
from models import inputs_for, tiny
from patched_models import assert_close, logits


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "gemma"])
@pytest.mark.parametrize("batch", [1, 3])
@torch.no_grad()
def test_a_fused_block_gives_the_bits_and_the_record_of_its_layers(family, batch):
    model, inputs = tiny(family), inputs_for(batch=batch)
    with layerops.patch(model) as slow, layerops.record():  # A recorder sees each call by itself.
        wanted = logits(model, inputs)
    with layerops.patch(model) as fast, torch.profiler.profile() as profile:
        assert torch.equal(logits(model, inputs), wanted)
    assert fast.calls == slow.calls and len(fast.fused) == 2
    assert sum(event.name == "aten::squeeze" for event in profile.events()) < 12  # As by layers.


@torch.no_grad()
def test_a_fused_block_notices_hooks_adapters_and_new_weights():
    def changes(model):
        block = model.model.layers[1]
        yield
        block.self_attn.o_proj.weight = nn.Parameter(block.self_attn.o_proj.weight * 2)
        yield
        handle = block.mlp.up_proj.register_forward_hook(lambda _, __, out: out * 3)
        yield
        handle.remove()
        handle = block.mlp.act_fn.register_forward_hook(lambda _, __, out: out + 1)
        yield
        handle.remove()
        down = block.mlp.down_proj  # Stored transposed, which the kernel declines half way.
        down.weight = nn.Parameter(down.weight.T.contiguous().T)
        yield
        for layer in (block.input_layernorm, block.mlp.gate_proj, block.self_attn.k_proj):
            kept, layer.weight = layer.weight, nn.Parameter(torch._neg_view(layer.weight))
            yield
            layer.weight = kept
        block.self_attn.v_proj = nn.Sequential(block.self_attn.v_proj, nn.Tanh())
        yield

    plain, patched = (tiny(dtype=torch.float32) for _ in range(2))
    layerops.patch(patched)
    for _ in zip(changes(plain), changes(patched)):
        assert_close(logits(patched), logits(plain))
