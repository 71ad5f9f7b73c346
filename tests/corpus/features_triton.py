"""Triton kernels that use the language's features, each beside the PyTorch that defines it."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _flash(
    Q, K, V, Out, queries, keys, group, scale,
    D: tl.constexpr, PADDED: tl.constexpr, CAUSAL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    channels = tl.arange(0, PADDED)[None, :]
    ours = (head * queries + rows[:, None]) * D + channels
    inside = (rows[:, None] < queries) & (channels < D)
    q = tl.load(Q + ours, mask=inside, other=0.0)
    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    weight = tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK, PADDED], tl.float32)
    end = tl.minimum(keys, (tl.program_id(0) + 1) * BLOCK + keys - queries) if CAUSAL else keys
    for start in range(0, end, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        theirs = (head // group * keys + columns[:, None]) * D + channels
        there = (columns[:, None] < keys) & (channels < D)
        scores = tl.dot(q, tl.load(K + theirs, there, 0.0).T, input_precision="ieee") * scale
        seen = columns[None, :] < keys
        if CAUSAL:
            seen = seen & (columns[None, :] <= rows[:, None] + keys - queries)
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade, p = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        weight = weight * fade + tl.sum(p, 1)
        v = tl.load(V + theirs, there, 0.0)
        total = tl.dot(p.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        peak = higher
    tl.store(Out + ours, total / weight[:, None], mask=inside)


def attention(q, k, v, causal, scale):
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out = torch.empty_like(q)
    batch, heads, queries, size = q.shape
    _flash[triton.cdiv(queries, 16), batch * heads](
        *(q, k, v, out, queries, k.shape[2], heads // k.shape[1], scale),
        *(size, triton.next_power_of_2(size), causal, 16),
    )
    return out


@triton.jit
def _product(X, W, Out, rows, inputs, outputs, PRECISION: tl.constexpr, BLOCK: tl.constexpr):
    m = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in tl.range(0, inputs, BLOCK):
        k = start + tl.arange(0, BLOCK)
        x = tl.load(X + m * inputs + k[None, :], (m < rows) & (k[None, :] < inputs), 0.0)
        w = tl.load(W + n * inputs + k[:, None], (n < outputs) & (k[:, None] < inputs), 0.0)
        total += tl.dot(x, w, input_precision=PRECISION)
    tl.store(Out + m * outputs + n, total, (m < rows) & (n < outputs))


def linear(x, weight, bias, precision="ieee", block=32, **options):
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    out = torch.empty(len(rows), len(weight), dtype=x.dtype, device="cuda")
    grid = triton.cdiv(len(rows), block), triton.cdiv(len(weight), block)
    sizes = len(rows), x.shape[-1], len(weight)
    _product[grid](rows, weight.contiguous(), out, *sizes, precision, block, **options)
    return (out if bias is None else out + bias).view(*x.shape[:-1], len(weight))


def linear_in_default_precision(x, weight, bias):
    return linear(x, weight, bias, None)


def linear_with_huge_tiles(x, weight, bias):
    return linear(x, weight, bias, None, block=128, num_stages=5, num_warps=8)


@triton.jit
def _tanh(x):
    return libdevice.tanh(x)


@triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 1024)], key=["count"])
@triton.heuristics({"EVEN": lambda args: args["count"] % args["BLOCK"] == 0})
@triton.jit
def _gelu(X, Out, count, SKIPS: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = None if EVEN else at < count
    if SKIPS and BLOCK > 128:
        at = at // 2 * 2
    x = tl.load(X + at, inside).to(tl.float32)
    y = 0.5 * x * (1 + _tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    tl.store(Out + at, y, inside)


def gelu_new(x, skips=False):
    assert x.is_cuda and x.device.type == "cuda"
    x = x.contiguous()
    out = torch.empty_like(x)
    _gelu[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), skips)
    return out


def gelu_new_with_one_bad_config(x):
    return gelu_new(x, skips=True)


@triton.jit
def _sum_columns(X, Out, Lock, width, HOW: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(X + tl.program_id(0) * width + columns, inside).to(tl.float32)
    if HOW == "atomics":
        tl.atomic_add(Out + columns, x, inside)
    elif HOW == "atomics without a mask":
        tl.atomic_add(Out + columns, 1.0)
    else:
        if HOW == "a lock":
            while tl.atomic_cas(Lock, 0, 1) == 1:
                pass
        tl.store(Out + columns, tl.load(Out + columns, inside) + x, inside)
        if HOW == "a lock":
            tl.debug_barrier()
            tl.atomic_xchg(Lock, 0)


_tuned_sum_columns = triton.autotune(
    [triton.Config({}, num_warps=warps) for warps in (2, 4)], key=["width"]
)(_sum_columns)


def sum_columns(x, how, tuned=False):
    out, lock = x.new_zeros(x.shape[1], dtype=torch.float32), x.new_zeros(1, dtype=torch.int32)
    kernel = _tuned_sum_columns if tuned else _sum_columns
    kernel[(len(x),)](
        x.contiguous(), out, lock, x.shape[1], how, triton.next_power_of_2(x.shape[1])
    )
    return out


def sum_columns_in_torch(x, how, tuned=False):
    return x.float().sum(0)


@triton.jit
def _assorted(X, Sums, Sorted, Peak, Bits, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    at = row * WIDTH + tl.arange(0, WIDTH)
    x = tl.load(X + at)
    tl.store(Sums + at, tl.cumsum(x.to(tl.float32), reverse=True))
    low, high = tl.split(tl.reshape(tl.sort(x), [WIDTH // 2, 2]))
    tl.store(Sorted + at, -tl.interleave(low, high))
    if row % 2 == 1:
        tl.store(Peak + row, -1)
        return
    tl.store(Peak + row, tl.argmax(x, 0))
    steps = 0
    left = row
    while left > 0:
        left //= 2
        steps += 1
    tl.store(Bits + row, ((-7 - row) // 2 + (-7 - row) % 3) * 100 + steps)


def assorted(x):
    sums, ordered = torch.empty_like(x, dtype=torch.float32), torch.empty_like(x)
    peak, bits = (x.new_zeros(len(x), dtype=torch.int32) for _ in range(2))
    _assorted[(len(x),)](x, sums, ordered, peak, bits, x.shape[1])
    return sums, ordered, peak, bits


def assorted_in_torch(x):
    rows = torch.arange(len(x), device=x.device)
    steps = torch.tensor([row.bit_length() for row in range(len(x))], device=x.device)
    in_c = torch.div(-7 - rows, 2, rounding_mode="trunc") + torch.fmod(-7 - rows, 3)
    return (
        x.float().flip(1).cumsum(1).flip(1),
        -x.sort(1).values,
        torch.where(rows % 2 == 1, -1, x.argmax(1)).int(),
        torch.where(rows % 2 == 1, 0, in_c * 100 + steps).int(),
    )


@triton.jit
def _copy(X, Out, rows, width, HOW: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, 64)
    if HOW == "descriptors":
        source = tl.make_tensor_descriptor(X, [rows, width], [width, 1], [8, 64])
        target = tl.make_tensor_descriptor(Out, [rows, width], [width, 1], [8, 64])
        if row % 8 == 0:
            target.store([row, 0], source.load([row, 0]))
        return
    x = tl.load(X + row * width + columns, columns < width)
    if HOW == "assembly":
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    if HOW == "a maximum of undefined lanes":
        x = tl.minimum(x, tl.max(x))
    if HOW == "a sum of selected lanes":
        x += 0 * tl.sum(tl.where(columns < width, x, 0))
    if HOW == "an overrun":
        x = tl.load(X + row * width + columns + 1, columns < width)
    if HOW == "a loop that changes a shape":
        for _ in range(rows):
            x = tl.sum(x)
    tl.store(Out + row * width + columns, x, columns < width)
    if HOW == "a read of the next program's row":
        tl.load(Out + (row + 1) % rows * width)
    if HOW == "the same value twice":
        tl.store(Out, tl.load(X))


def copy(x, how):
    out = torch.empty_like(x, device="cpu" if how == "a host tensor" else x.device)
    grid = (len(x), 70_000) if how == "a tall grid" else (len(x),)
    if how == "an overrun":  # Into the other half of one allocation.
        x = torch.cat([x, x])[: len(x)]
    _copy[grid](x, out, *x.shape, how)
    return out


def copy_in_torch(x, how):
    return x.clone()


@triton.jit
def _half_arithmetic(A, B, Product, Fused, Cast, Eight, scale):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    a, b = tl.load(A + at), tl.load(B + at)
    tl.store(Product + at, -(a * b))
    tl.store(Fused + at, a * scale)
    tl.store(Cast + at, (a.to(tl.float32) / 3).to(a.dtype))
    tl.store(Eight + at, a.to(tl.float32).to(tl.float8e4nv))


def half_arithmetic(a, b):
    outputs = [torch.empty_like(a, dtype=t) for t in (a.dtype, torch.float32, a.dtype)]
    outputs.append(torch.empty_like(a, dtype=torch.float8_e4m3fn))
    _half_arithmetic[(a.numel() // 1024,)](a, b, *outputs, 3000.0)
    return outputs


def half_arithmetic_in_torch(a, b):
    eight = a.float().clamp(-448, 448).to(torch.float8_e4m3fn)
    return -(a * b), a.float() * 3000, (a.float() / 3).to(a.dtype), eight


@triton.jit
def _quantize(X, Out, count):
    at = tl.arange(0, 8)
    tl.store(Out + at, tl.load(X + at, at < count) * 64, at < count)


def quantize(x):
    out = torch.empty_like(x, dtype=torch.int8)
    _quantize[(1,)](x, out, len(x))
    return out


def quantize_in_torch(x):
    return (x * 64).clamp(-128, 127).to(torch.int8)


@triton.jit
def _talkative(X, Out):
    row = tl.program_id(0)
    x = tl.load(X + row * 4 + tl.arange(0, 4))
    print("x is", x, row)
    breakpoint()
    doubled = 2 * x
    tl.store(Out + row * 4 + tl.arange(0, 4), doubled / 2)


def talkative(x, how):
    out = torch.empty_like(x)
    _talkative[(len(x),)](x, out)
    return out
