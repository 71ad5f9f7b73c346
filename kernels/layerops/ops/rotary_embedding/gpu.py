"""Rotary embedding on a GPU: one program for a block of one token's query or key heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerops.gpu.rows import as_rows

_PAIRS_IN_A_BLOCK = 512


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
    warps: int = 4,
) -> tuple[Tensor, Tensor]:
    outputs = query.new_empty(query.shape), key.new_empty(key.shape)
    query, key = (each if each.stride(2) == 1 else each.contiguous() for each in (query, key))
    cache, pairs = as_rows(cos_sin_cache), cos_sin_cache.shape[1] // 2
    block = triton.next_power_of_2(pairs)
    heads = max(1, _PAIRS_IN_A_BLOCK // block)
    with torch.cuda.device(query.device):
        grid = len(positions), triton.cdiv(query.shape[1], heads) + triton.cdiv(key.shape[1], heads)
        rotary_kernel[grid](
            *(positions.contiguous(), cache, query, key, *outputs, len(cache), cache.stride(0)),
            *(query.shape[1], *query.stride()[:2], key.shape[1], *key.stride()[:2]),
            *(query.shape[2], pairs, bool(is_neox), heads, block),
            num_warps=warps,
        )
    return outputs
