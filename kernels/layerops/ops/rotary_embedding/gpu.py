"""Rotary embedding on a GPU: one program for a block of one token's query or key heads."""

import triton
import triton.language as tl
from torch import Tensor

from layerops.gpu.launching import launch
from layerops.gpu.rows import as_rows
from layerops.gpu.sizes import blocks, power_of_two


@triton.jit
def _turn(
    X: tl.tensor,
    Out: tl.tensor,
    first: tl.tensor,
    heads: tl.tensor,
    head_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    NEOX: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, pair = first + tl.arange(0, HEADS)[:, None].to(tl.int64), tl.arange(0, BLOCK)[None, :]
    X += head * head_stride
    Out += head * SIZE
    if NEOX:
        inside = (head < heads) & (pair < PAIRS)
        u = tl.load(X + pair, mask=inside).to(tl.float32)
        v = tl.load(X + PAIRS + pair, mask=inside).to(tl.float32)
        tl.store(Out + pair, u * cos - v * sin, mask=inside)
        tl.store(Out + PAIRS + pair, v * cos + u * sin, mask=inside)
    else:  # Loaded whole and then split, so that the accesses stay contiguous.
        channel = tl.arange(0, 2 * BLOCK)[None, :]
        inside = (head < heads) & (channel < 2 * PAIRS)
        u, v = tl.load(X + channel, mask=inside).to(tl.float32).reshape(HEADS, BLOCK, 2).split()
        tl.store(Out + channel, tl.interleave(u * cos - v * sin, v * cos + u * sin), mask=inside)
    for start in range(2 * PAIRS, SIZE, 2 * BLOCK):
        kept = start + tl.arange(0, 2 * BLOCK)[None, :]
        is_kept = (head < heads) & (kept < SIZE)
        tl.store(Out + kept, tl.load(X + kept, mask=is_kept), mask=is_kept)


@triton.jit(do_not_specialize=["query_heads", "key_heads", "length"])
def rotary_kernel(
    Positions: tl.tensor,
    Cache: tl.tensor,
    Query: tl.tensor,
    Key: tl.tensor,
    QueryOut: tl.tensor,
    KeyOut: tl.tensor,
    length: tl.tensor,
    cache_stride: tl.tensor,
    query_heads: tl.tensor,
    query_stride: tl.tensor,
    query_step: tl.tensor,
    key_heads: tl.tensor,
    key_stride: tl.tensor,
    key_step: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    NEOX: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS
    position, pair = tl.load(Positions + token).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    # A kernel cannot raise, so a position outside the cache gives NaN, and reads nothing.
    known = (pair < PAIRS) & (position >= 0) & (position < length)
    Cache += position * cache_stride + pair
    cos = tl.load(Cache, mask=known, other=float("nan")).to(tl.float32)
    sin = tl.load(Cache + PAIRS, mask=known, other=float("nan")).to(tl.float32)
    past_query = first - tl.cdiv(query_heads, HEADS) * HEADS
    if past_query < 0:
        Query += token * query_stride
        QueryOut += token * query_heads * SIZE
        _turn(
            Query,
            QueryOut,
            first,
            query_heads,
            query_step,
            cos,
            sin,
            SIZE,
            PAIRS,
            NEOX,
            HEADS,
            BLOCK,
        )
    else:
        Key += token * key_stride
        KeyOut += token * key_heads * SIZE
        _turn(
            Key, KeyOut, past_query, key_heads, key_step, cos, sin, SIZE, PAIRS, NEOX, HEADS, BLOCK
        )


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    block: int = 512,
    warps: int = 4,
) -> tuple[Tensor, Tensor]:
    """A program turns `block` pairs of channels."""
    outputs = query.new_empty(query.shape), key.new_empty(key.shape)
    query, key = (each if each.stride(2) == 1 else each.contiguous() for each in (query, key))
    (tokens, query_heads, size), key_heads = query.shape, key.shape[1]
    (length, width), (cache, cache_stride) = cos_sin_cache.shape, as_rows(cos_sin_cache)
    pairs = power_of_two(width // 2)
    heads = max(1, block // pairs)
    launch(
        rotary_kernel,
        (tokens, blocks(query_heads, heads) + blocks(key_heads, heads), 1),
        (positions.contiguous(), cache, query, key, *outputs),
        (
            *(length, cache_stride, query_heads, *query.stride()[:2], key_heads, *key.stride()[:2]),
            *(size, width // 2, bool(is_neox), heads, pairs),
        ),
        warps,
    )
    return outputs
