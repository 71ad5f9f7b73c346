"""Attention with grouped heads, causal from the bottom right."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerops.ops.arguments import require_float, require_like
from layerops.spec import Cost, Dim, InputFactory, Spec, widened


def visible(q: Tensor, k: Tensor) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    return torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    """softmax(scale * q kᵀ) v, for q[B, H, Sq, D] and k, v[B, Hk, Sk, D].

    Query head h reads key head h // (H / Hk). If causal, query i sees keys up to i + Sk - Sq.
    """
    # Flash kernels round the probabilities here, to feed the matrix units.
    return (
        _averaged(_scores(q, k, causal, scale).softmax(-1).to(q.dtype), v).flatten(1, 2).to(q.dtype)
    )


def _scores(q: Tensor, k: Tensor, causal: bool, scale: float) -> Tensor:
    grouped = widened(q).unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    scores = grouped @ widened(k)[:, :, None].mT * scale
    return scores.masked_fill(~visible(q, k), -math.inf) if causal else scores


def _averaged(probabilities: Tensor, v: Tensor) -> Tensor:
    return widened(probabilities) @ widened(v)[:, :, None]


def _as_flash_kernels_do(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    """Their backward pass differentiates the softmax's sum by the output as it was rounded."""
    scores = _scores(q, k, causal, scale)
    probabilities = (scores - scores.logsumexp(-1, keepdim=True).detach()).exp()
    out, total = _averaged(probabilities.to(q.dtype), v), probabilities.sum(-1, keepdim=True)
    return (out - out.detach().to(q.dtype) * (total - total.detach())).flatten(1, 2).to(q.dtype)


def _aten(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    square = q.shape[2] == k.shape[2]  # torch's own causal flag counts from the top left.
    mask = visible(q, k) if causal and not square and q.shape[2] > 1 else None
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal and square, scale=scale, enable_gqa=True
    )


def _validate(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> None:
    require_float("q", q, 4)
    require_float("k", k, 4)
    batch, heads, queries, head_size = q.shape
    _, kv_heads, keys, _ = k.shape
    require_like("k", k, (batch, kv_heads, keys, head_size), q)
    require_like("v", v, k.shape, q)
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"{heads} query heads do not split evenly over {kv_heads} key heads")
    if causal and queries > keys:
        raise ValueError(f"causal attention needs no more queries ({queries}) than keys ({keys})")


def _inputs(
    make: InputFactory,
    batch: int,
    kv_heads: int,
    group: int,
    queries: int,
    keys: int,
    head_size: int,
    causal: bool,
    sharpness: float,
) -> tuple[Any, ...]:
    return (
        make.activation(batch, kv_heads * group, queries, head_size),
        make.activation(batch, kv_heads, keys, head_size),
        make.activation(batch, kv_heads, keys, head_size),
        causal,
        sharpness * head_size**-0.5,
    )


def _cost(itemsize: int, queries: int, keys: int, causal: bool, group: int, **sizes: Any) -> Cost:
    seen = queries * keys - causal * queries * (queries - 1) // 2
    channels = sizes["batch"] * sizes["kv_heads"] * sizes["head_size"]
    return Cost(2 * channels * (group * queries + keys) * itemsize, 4 * channels * group * seen)


SPECS = (
    Spec(
        reference=attention,
        validate=_validate,
        dims={
            "batch": Dim(2, (0, 1, 3, 17), is_batch=True),
            "kv_heads": Dim(2, (1, 3, 8)),
            "group": Dim(2, (1, 3, 8)),
            "queries": Dim(19, (1, 2, 16, 37, 64, 129, 300)),
            "keys": Dim(37, (1, 2, 19, 64, 65, 129, 300, 1025, 8193)),
            "head_size": Dim(64, (32, 80, 96, 128, 256), step=16),
        },
        options={"causal": (True, False), "sharpness": (1.0, 0.25, 3.0)},
        allows=lambda queries, keys, causal, **_: queries <= keys or not causal,
        inputs=_inputs,
        cost=_cost,
        with_batch=3,
        timed=tuple(
            {"batch": 1, "kv_heads": kv, "group": group, "queries": q, "keys": k, "head_size": size}
            for q, k in ((1, 128), (1, 1024), (1, 8192), (512, 512), (2048, 2048))
            for kv, group, size in ((3, 3, 64), (8, 4, 128))
        ),
        roundings=(
            lambda q, k, v, causal, scale: attention(q * scale, k, v, causal, 1.0),
            _as_flash_kernels_do,
        ),
        unmasked=lambda q, k, v, causal, scale: attention(q, k, v, False, scale),
        aten=_aten,
    ),
)
