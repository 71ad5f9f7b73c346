"""Flash attention on the CPU, made for decoding.

A task takes some queries of the heads that share a key head, over a span of the keys. It leaves
each query's state: the weighted sum of values, the highest score, and the sum of weights. A second
step merges the spans.
"""

import math
from collections import namedtuple
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from numba import float32, float64, int64, types
from numba.extending import register_jitable
from torch import Tensor

from layerops.cpu.features import ANY_ROWS, has_matrix_kernels
from layerops.cpu.functions import exp2
from layerops.cpu.gemm import add_weighted_rows, dot_products, floats, upcast_bytes, upcast_row
from layerops.cpu.jit import Variants, compile_entry, inlined, variant
from layerops.cpu.outputs import Layout, contiguous
from layerops.cpu.pointers import LINE, free, heap_space, read, stack_space, write
from layerops.cpu.tensors import INT32, geometry_of, have_one_shape, size_of, stride_of
from layerops.cpu.threads import for_rows
from layerops.cpu.vectors import FLOAT32, ITEMSIZES, LANES, at_least, largest, splat, store, total

Heads = namedtuple("Heads", ["address", "batch_stride", "head_stride", "stride"])
# A key head has `rows` queries, in `blocks`; each meets the keys in `spans` of length `span`.
Plan = namedtuple("Plan", "kv_heads group queries keys size rows blocks spans span offset")
_HEADS, _PLAN = (types.NamedUniTuple(int64, len(kind._fields), kind) for kind in (Heads, Plan))
_ARGUMENTS = types.Tuple((*[int64] * 4, _HEADS, _HEADS, _HEADS, _PLAN, float64))
_ATTEND, _MERGE = range(2)
_ROW_BLOCK, _CHUNK = 16, 128
_SCORES_STRIDE = 4 * _CHUNK
_SCORES_BYTES = _ROW_BLOCK * _SCORES_STRIDE
_TASKS = 64  # Keys are split to give about this many; by the threads, results would vary.
_LOWEST = -3.4e38  # Finite, so that a span with no visible key gives no NaN.
_LOG2_E = math.log2(math.e)


@inlined
def _head(heads: Heads, batch: int, head: int) -> int:
    return heads.address + batch * heads.batch_stride + head * heads.head_stride


@inlined
def _weigh(scores: int, count: int, visible: int, scale: float, state: int, length: int) -> None:
    """Turns a row's scores into weights, and rescales its state to the new highest score."""
    for at in range(0, count, LANES):
        store(FLOAT32, scores, at, None, floats(scores, at) * scale)
    for at in range(max(0, min(visible, count)), (count + LANES - 1) // LANES * LANES):
        write(scores + 4 * at, -math.inf)
    before = read(state + length, float32)
    highs, sums = splat(before), splat(0)
    for at in range(0, count, LANES):
        highs = at_least(highs, floats(scores, at))
    highest = largest(highs)
    for at in range(0, count, LANES):
        weights = exp2(FLOAT32, (floats(scores, at) - highest) * _LOG2_E)
        store(FLOAT32, scores, at, None, weights)
        sums += weights
    kept = float32(1)
    if highest != before:
        kept = math.exp(before - highest)
        for at in range(0, length // 4, LANES):
            store(FLOAT32, state, at, None, floats(state, at) * kept)
    write(state + length, highest)
    write(state + length + 4, read(state + length + 4, float32) * kept + total(sums))


@inlined
def _attend(
    X: int, task: int, wide: int, states: int, q: Heads, k: Heads, v: Heads, how: Any
) -> None:
    plan, scale = how
    scores, stride = stack_space(_SCORES_BYTES), upcast_bytes(plan.size)
    rest, span = divmod(task, plan.spans)
    pair, block = divmod(rest, plan.blocks)
    # Early and late blocks alternate, so that each thread gets its share of a causal triangle.
    block = block // 2 if block % 2 == 0 else plan.blocks - 1 - block // 2
    batch, kv_head = divmod(pair, plan.kv_heads)
    top = block * _ROW_BLOCK
    height = min(_ROW_BLOCK, plan.rows - top)
    place = ((pair * plan.spans + span) * plan.rows + top) * stride
    wide, states = wide + place, states + place
    for row in range(height):
        query, head = divmod(top + row, plan.group)
        source = _head(q, batch, kv_head * plan.group + head) + query * q.stride
        upcast_row(X, wide + row * stride, source, plan.size)
        for at in range(0, plan.size, LANES):
            store(FLOAT32, states + row * stride, at, None, splat(0))
        write(states + (row + 1) * stride - LINE, _LOWEST)
        write(states + (row + 1) * stride - LINE + 4, 0)
    stop = min((span + 1) * plan.span, plan.keys, (top + height - 1) // plan.group + plan.offset)
    for start in range(span * plan.span, stop, _CHUNK):
        count = min(_CHUNK, stop - start)
        keys = _head(k, batch, kv_head) + start * k.stride
        values = _head(v, batch, kv_head) + start * v.stride
        for at in range(0, count, LANES):
            panel = (keys + at * k.stride, k.stride, min(LANES, count - at))
            sums = (scores + 4 * at, _SCORES_STRIDE)
            dot_products(X, sums, (wide, stride, height), panel, plan.size, False)
        for row in range(height):
            visible = (top + row) // plan.group + plan.offset - start
            state = states + row * stride
            _weigh(scores + row * _SCORES_STRIDE, count, visible, scale, state, stride - LINE)
        for at in range(0, plan.size, LANES):
            columns = (values + at * ITEMSIZES[X], v.stride, count)
            weights = (scores, _SCORES_STRIDE, height)
            add_weighted_rows(X, (states + 4 * at, stride), weights, columns, plan.size - at, 1.0)


@inlined
def _merge(X: int, index: int, out: int, states: int, plan: Plan) -> None:
    stride = upcast_bytes(plan.size)
    pair, row = divmod(index, plan.rows)
    query, head = divmod(row, plan.group)
    first, step = states + (pair * plan.spans * plan.rows + row) * stride, plan.rows * stride
    highest, weights = float32(_LOWEST), float32(0)
    for span in range(plan.spans):
        highest = max(highest, read(first + span * step + stride - LINE, float32))
    for span in range(plan.spans):
        ends = first + span * step + stride - LINE
        write(ends, math.exp(read(ends, float32) - highest))
        weights += read(ends, float32) * read(ends + 4, float32)
    target = ((pair * plan.group + head) * plan.queries + query) * plan.size
    for at in range(0, plan.size, LANES):
        value = splat(0)
        for span in range(plan.spans):
            state = first + span * step
            value += floats(state, at) * read(state + stride - LINE, float32)
        store(X, out, target + at, min(LANES, plan.size - at), value / weights)


def _define(X: int, _: int) -> Callable[[int, int, int], None]:
    def attend(first: int, end: int, arguments: int) -> None:
        step, out, wide, states, q, k, v, plan, scale = read(arguments, _ARGUMENTS)
        for index in range(first, end):
            if step == _ATTEND:
                _attend(X, index, wide, states, q, k, v, (plan, float32(scale)))
            else:
                _merge(X, index, out, states, plan)

    return attend


@register_jitable
def _heads_of(tensor: Any) -> Heads:
    return Heads(tensor.address, stride_of(tensor, 0), stride_of(tensor, 1), stride_of(tensor, 2))


@compile_entry
def _launch(
    table: int,
    most_queries: int,
    out_id: int,
    q_id: int,
    k_id: int,
    v_id: int,
    causal: bool,
    scale: float,
) -> bool:
    q, k, v = geometry_of(q_id), geometry_of(k_id), geometry_of(v_id)
    for each in (q, k, v):
        if not each.address or each.rank != 4 or each.format != q.format or q.format >= INT32:
            return False
        if stride_of(each, 3) != each.itemsize or size_of(each, 3) != size_of(q, 3):
            return False
    batch, heads, queries, size = size_of(q, 0), size_of(q, 1), size_of(q, 2), size_of(q, 3)
    kv_heads, keys, kernel = size_of(k, 1), size_of(k, 2), variant(table, q.format, q.format)
    if not (kernel and have_one_shape(k_id, v_id) and size_of(k, 0) == batch):
        return False
    if not batch * heads * queries * size * kv_heads * keys or heads % kv_heads:
        return False
    if queries > most_queries or (causal and queries > keys):
        return False
    group, pairs = heads // kv_heads, batch * kv_heads
    rows = group * queries
    blocks, chunks = (rows - 1) // _ROW_BLOCK + 1, (keys - 1) // _CHUNK + 1
    span = _CHUNK * ((chunks - 1) // max(1, _TASKS // (pairs * blocks)) + 1)
    spans, offset = (keys - 1) // span + 1, keys - queries + 1 if causal else keys
    plan = Plan(kv_heads, group, queries, keys, size, rows, blocks, spans, span, offset)
    space = pairs * spans * rows * upcast_bytes(size)
    wide = heap_space(2 * space)
    shared = (geometry_of(out_id).address, wide, wide + space)
    tensors = (_heads_of(q), _heads_of(k), _heads_of(v), plan, scale)
    work = min(span, keys) * size * (min(rows, _ROW_BLOCK) + 1)
    for_rows(kernel, pairs * blocks * spans, work, (_ATTEND, *shared, *tensors))
    for_rows(kernel, pairs * rows, spans * size, (_MERGE, *shared, *tensors))
    free(wide)
    return True


_KERNELS = Variants("attention", _define)


@lru_cache(maxsize=1024)
def _layout_and_limit(shape: torch.Size, dtype: torch.dtype) -> tuple[Layout, int]:
    """The output's layout, and the number of queries past which torch's kernel is faster."""
    is_torch_slow = not has_matrix_kernels(dtype) and all(d % LANES == 0 for d in shape[-1:])
    return contiguous(*shape), 1024 if is_torch_slow else 4


def prefers_attention(q: Tensor, *_: Any) -> bool:
    return q.shape[2] <= _layout_and_limit(q.shape, q.dtype)[1]


def try_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, most_queries: int = 0
) -> Tensor | None:
    layout, limit = _layout_and_limit(q.shape, q.dtype)
    out, most_queries = q.new_empty_strided(*layout), most_queries or limit
    tensors = out._cdata, q._cdata, k._cdata, v._cdata
    return out if _launch(_KERNELS.table, most_queries, *tensors, causal, scale) else None


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    if q.numel() == 0 or k.numel() == 0:
        return torch.zeros_like(q, memory_format=torch.contiguous_format)
    return _KERNELS.run(try_attention, q, q, q, k, v, bool(causal), float(scale), ANY_ROWS)


into_attention = partial(_launch, _KERNELS.table, ANY_ROWS)
