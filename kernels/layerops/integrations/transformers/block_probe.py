"""Confirms that a decoder block is wired as Llama's is, by running its code on made-up parts."""

import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from layerops.integrations.transformers.attention import obstacle
from layerops.integrations.transformers.probing import agree, noise, stand_in
from layerops.integrations.transformers.rebinding import with_globals

_HEADS = 2


def _part(seed: int, x: Tensor) -> Tensor:
    """Unlike any other part, and not linear, so that a missing or an extra step shows."""
    return x.roll(seed, -1) * (1 + 0.1 * seed) + (x * seed).sin()


def _turn(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return q * cos + sin, k * sin + cos


def _mix(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return (q * scale + 2 * k + 3 * v).transpose(1, 2)


def is_wired_as_llama(block: Any) -> bool:
    layer = block.self_attn
    size, scale, index = (
        getattr(layer, name, None) for name in ("head_dim", "scaling", "layer_idx")
    )
    if not (isinstance(size, int) and isinstance(scale, float) and isinstance(index, int)):
        return False
    first, second, mlp, q_proj, k_proj, v_proj, o_proj = (partial(_part, n) for n in range(1, 8))

    def update(k: Tensor, v: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return k + (layer_idx - index + 1), v - 1

    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> Any:
        if mask is not None or obstacle(q, k, v, options):
            raise NotImplementedError
        return _mix(q, k, v, options["scaling"]), None

    interfaces = SimpleNamespace(get_interface=lambda *_: attend)
    names = {"apply_rotary_pos_emb": _turn, "ALL_ATTENTION_FUNCTIONS": interfaces}
    projections = {"q_proj": q_proj, "k_proj": k_proj, "v_proj": v_proj, "o_proj": o_proj}
    self_attn = stand_in(layer, with_globals(type(layer).forward, names), **projections)
    theirs = stand_in(
        block, self_attn=self_attn, mlp=mlp, input_layernorm=first, post_attention_layernorm=second
    )
    x = noise(3, 1, _HEADS * size) * torch.tensor([1e-2, 1, 1e5])[:, None, None]
    angles = noise(size, seed=1), noise(size, seed=2)

    def ours() -> Tensor:
        q, k, v = (each(first(x)).view(-1, _HEADS, 1, size) for each in (q_proj, k_proj, v_proj))
        q, k = _turn(q, k, *angles)
        hidden = x + o_proj(_mix(q, *update(k, v, index), scale).reshape(x.shape))
        return hidden + mlp(second(hidden))

    options = {cache_name(block): SimpleNamespace(update=update), "position_embeddings": angles}
    return agree(partial(theirs, x, attention_mask=None, **options), ours)


def cache_name(block: Any) -> str:
    """transformers has renamed this argument."""
    return (
        "cache"
        if "cache" in inspect.signature(type(block).forward).parameters
        else "past_key_values"
    )
