"""Rotary position embedding, with vLLM's cache layout."""

from typing import Any

import torch
from torch import Tensor

from layerops.ops.arguments import require_float, require_like, require_shape
from layerops.spec import ROWS, Cost, Dim, InputFactory, Spec

_POSITIONS = 300


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Tensor:
    pairs = cos.shape[-1]
    if is_neox:
        u, v = heads[..., :pairs], heads[..., pairs : 2 * pairs]
    else:
        u, v = heads[..., : 2 * pairs : 2], heads[..., 1 : 2 * pairs : 2]
    rotated = torch.stack((u * cos - v * sin, v * cos + u * sin), -2 if is_neox else -1)
    return torch.cat((rotated.flatten(-2).to(heads.dtype), heads[..., 2 * pairs :]), -1)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor]:
    """Turn each pair of channels of query[T, H, D] and key[T, Hk, D] by its position's angle.

    A row of the cache holds r/2 cosines, then r/2 sines; channels from r on pass through. NeoX
    pairs channels (i, i + r/2), GPT-J pairs (2i, 2i + 1).
    """
    cos, sin = cos_sin_cache.index_select(0, positions)[:, None].chunk(2, -1)
    return _rotated(query, cos, sin, is_neox), _rotated(key, cos, sin, is_neox)


def _validate(positions: Tensor, query: Tensor, key: Tensor, cache: Tensor, is_neox: bool) -> None:
    require_float("query", query, 3)
    require_float("key", key, 3)
    require_float("cos_sin_cache", cache, 2)
    tokens, _, head_size = query.shape
    require_like("key", key, (tokens, key.shape[1], head_size), query)
    require_shape("positions", positions, (tokens,), query)
    require_shape("cos_sin_cache", cache, cache.shape, query)
    if positions.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"positions must be int32 or int64, not {positions.dtype}")
    if cache.shape[1] % 2 or not 0 < cache.shape[1] <= head_size:
        raise ValueError(
            f"cos_sin_cache must have an even width of 2 to {head_size}, not {cache.shape[1]}"
        )


def _inputs(
    make: InputFactory,
    tokens: int,
    kv_heads: int,
    group: int,
    head_size: int,
    is_neox: bool,
    share: float,
) -> tuple[Any, ...]:
    pairs = max(1, int(head_size * share) // 2)
    angles = torch.outer(torch.arange(_POSITIONS), 10_000 ** -(torch.arange(pairs) / pairs))
    return (
        make.integers(tokens, low=0, high=_POSITIONS, dtype=torch.int64),
        make.activation(tokens, kv_heads * group, head_size),
        make.activation(tokens, kv_heads, head_size),
        make.table(torch.cat((angles.cos(), angles.sin()), -1)),
        is_neox,
    )


def _cost(itemsize: int, tokens: int, kv_heads: int, group: int, head_size: int, **_: Any) -> Cost:
    elements = tokens * kv_heads * (group + 1) * head_size
    return Cost((2 * elements + tokens * head_size) * itemsize + 8 * tokens, 3 * elements)


SPECS = (
    Spec(
        reference=rotary_embedding,
        validate=_validate,
        dims={
            "tokens": ROWS,
            "kv_heads": Dim(2, (1, 3, 8, 40)),
            "group": Dim(3, (1, 4, 7)),
            "head_size": Dim(64, (2, 6, 32, 80, 96, 128, 256), step=2),
        },
        options={"is_neox": (True, False), "share": (1.0, 0.5, 0.25)},
        inputs=_inputs,
        cost=_cost,
        with_batch=3,
        timed=tuple(
            {"tokens": tokens, "kv_heads": kv_heads, "group": group, "head_size": head_size}
            for tokens in (1, 16, 128, 1024, 8192)
            for kv_heads, group, head_size in ((3, 3, 64), (5, 1, 80), (8, 4, 128))
        ),
    ),
)
