"""Flash attention on a GPU, forward.

A program's rows are queries times the heads of one group, which all read the same keys. With too
few rows to fill the chip, as in decoding, the keys are split among programs and merged afterwards.
"""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerops.gpu.launching import (
    chip,
    has_tensor_cores,
    launch,
    pdl_launch_dependents,
    pdl_wait,
)
from layerops.gpu.sizes import blocks, power_of_two
from layerops.ops.attention.spec import SPECS

_LARGEST_HEAD = 256
_LONGEST_STRIDE = 2**22  # From key to key: 32 bits then span a block of 512.
_MOST_SPLITS = 64
_MERGED = 32  # Channels in one program of `merge_kernel`.
_FEW_ROWS = tl.constexpr(16)
# After each row of a split's result: its highest score, its sum of weights, and room to align.
_EXTRA = tl.constexpr(4)
_LOWEST = tl.constexpr(-3e38)  # Finite, so that a row which has seen no key yet is not NaN.


@triton.jit
def _block(
    X: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    lanes: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """Offsets within a block have 32 bits, which saves registers."""
    X += start.to(tl.int64) * stride
    return tl.load(X + (lanes[:, None] * stride + channel), mask=inside, other=0.0)


@triton.jit(do_not_specialize=["kv_heads", "group", "queries", "keys", "lead", "span"])
def attention_kernel(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    size: tl.tensor,
    lead: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    IS_SPLIT: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Query i sees keys up to i + lead. A split takes `span` blocks. Scores are in base two."""
    pdl_launch_dependents()
    program, split, down = tl.program_id(0), tl.program_id(1), tl.cdiv(queries * group, ROWS)
    pairs = tl.num_programs(0) // down
    top = (down - 1 - program // pairs) * ROWS  # The last queries see most keys, so start first.
    batch = (program % pairs // kv_heads).to(tl.int64)
    kv_head = (program % kv_heads).to(tl.int64)
    row, channel = top + tl.arange(0, ROWS), tl.arange(0, SIZE)[None, :]
    query, head = row // group, kv_head * group + row % group
    is_ours = (query < queries)[:, None] & (channel < size)
    Q += batch * q_strides[0] + head * q_strides[1] + query.to(tl.int64) * q_strides[2]
    q = tl.load(Q[:, None] + channel, mask=is_ours, other=0.0)
    lanes = tl.arange(0, KEYS)
    K += batch * k_strides[0] + kv_head * k_strides[1]
    V += batch * v_strides[0] + kv_head * v_strides[1]

    last_seen = tl.minimum(query + lead, keys - 1)[:, None]
    begin = split * span
    end = min(begin + span, tl.cdiv(min((top + ROWS - 1) // group + lead + 1, keys), KEYS))
    # Every row sees all of the blocks before this one. Few rows do not repay a loop for those.
    edge = max(begin, min(end, min(top // group + lead + 1, keys) // KEYS))
    edge = edge if ROWS > _FEW_ROWS else begin
    highest = tl.full([ROWS], _LOWEST, tl.float32)
    total, sums = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, SIZE], tl.float32)
    for MASKED in tl.static_range(0 if ROWS > _FEW_ROWS else 1, 2):
        for block in range(edge if MASKED else begin, end if MASKED else edge):
            start = block * KEYS
            inside = (channel < size) & (lanes[:, None] < keys - start if MASKED else True)
            k = _block(K, k_strides[2], start, lanes, channel, inside)
            v = _block(V, v_strides[2], start, lanes, channel, inside)
            scores = tl.dot(q, k.T, input_precision="ieee") * tl.cast(scale, tl.float32)
            if MASKED:
                scores = tl.where(start + lanes[None, :] <= last_seen, scores, float("-inf"))
            higher = tl.maximum(highest, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
            highest, total = higher, total * fade + tl.sum(weights, 1)
            sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")

    place = (batch * kv_heads * group + head) * queries + query
    if IS_SPLIT:
        Out += (place * tl.num_programs(1) + split) * (size + _EXTRA)
        tl.store(Out[:, None] + channel, sums, mask=is_ours)
        tl.store(Out + size, highest, mask=query < queries)
        tl.store(Out + size + 1, total, mask=query < queries)
    else:
        tl.store(Out + place[:, None] * size + channel, sums / total[:, None], mask=is_ours)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    Parts: tl.tensor,
    Out: tl.tensor,
    size: tl.tensor,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    row, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    split = tl.arange(0, SPLITS)[:, None]
    Parts += (row * splits + split) * (size + _EXTRA)
    sums = tl.load(Parts + channel, mask=(split < splits) & (channel < size), other=0.0)
    highest = tl.load(Parts + size, mask=split < splits, other=_LOWEST)
    total = tl.load(Parts + size + 1, mask=split < splits, other=0.0)
    fade = tl.exp2(highest - tl.max(highest))
    merged = tl.sum(sums * fade, 0) / tl.sum(total * fade)
    tl.store(Out + row * size + channel, merged, mask=channel < size)


@lru_cache(maxsize=1024)
def _settings(rows: int, size: int, itemsize: int, device: int) -> tuple[int, ...]:
    """The rows and keys of a block, then warps, stages and waves."""
    stages = 3 if chip(device).has_deep_pipelines else 2
    if not has_tensor_cores(device, itemsize):
        return 16, 32 if size <= 64 else 16, 4, 2 if size <= 128 else 1, 2
    if rows <= 32 or size > 128:
        return 16, 64 if size <= 128 else 32, 4, stages, 2
    return (64, 64, 4, stages, 1) if size <= 64 else (128, 64, 8, stages, 1)


def _readable(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """With its first three strides. It is copied only if its heads are not contiguous."""
    strides = x.stride()
    if strides[3] != 1 or strides[2] > _LONGEST_STRIDE:
        strides = (x := x.clone(memory_format=torch.contiguous_format)).stride()
    return x, strides[:3]


def prefers_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> bool:
    """Decoding, and wherever torch would build a mask or the scores. Its own prefill is better."""
    (_, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    is_unfused = (causal and queries < keys) or (q.itemsize == 4 and heads != kv_heads)
    return size <= _LARGEST_HEAD and (queries == 1 or is_unfused)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    block_rows: int | None = None,
    block_keys: int | None = None,
    warps: int | None = None,
    stages: int | None = None,
    waves: int | None = None,
    unsplit: int = 4,
) -> Tensor:
    """Over `unsplit` blocks of keys are split, until each processor has `waves` programs."""
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    out = q.new_empty(q.shape)
    if out.numel() == 0 or keys == 0:
        return out.zero_()
    if size > _LARGEST_HEAD:  # A block of such heads would not fit in shared memory.
        return out.copy_((SPECS[0].aten or SPECS[0].reference)(q, k, v, causal, scale))
    group, padded, device = heads // kv_heads, power_of_two(size, 32), q.get_device()
    usual = _settings(queries * group, padded, q.itemsize, device)
    tile = block_rows or usual[0], block_keys or usual[1]
    programs, steps = batch * kv_heads * blocks(queries * group, tile[0]), blocks(keys, tile[1])
    wanted = (waves or usual[4]) * chip(device).processors // programs
    span = blocks(steps, max(1, min(wanted, _MOST_SPLITS))) if steps > unsplit else steps
    splits, results = blocks(steps, span), batch * heads * queries
    (q, q_strides), (k, k_strides), (v, v_strides) = _readable(q), _readable(k), _readable(v)
    parts = out
    if splits > 1:
        parts = q.new_empty(results * splits * (size + _EXTRA.value), dtype=torch.float32)
    launch(
        attention_kernel,
        (programs, splits, 1),
        (q, k, v, parts),
        (
            *(q_strides, k_strides, v_strides, kv_heads, group, queries, keys, size),
            *(keys - queries if causal else keys, span, float(scale) * math.log2(math.e)),
            *(splits > 1, padded, *tile),
        ),
        warps or usual[2],
        stages or usual[3],
    )
    if splits > 1:
        grid, numbers = (results, blocks(size, _MERGED), 1), (size, splits, _MOST_SPLITS, _MERGED)
        launch(merge_kernel, grid, (parts, out), numbers, warps=2, pdl=True)
    return out
