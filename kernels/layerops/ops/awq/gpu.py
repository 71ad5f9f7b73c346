"""AWQ on a GPU. The product reads each word as two halves, of four even or four odd columns."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from layerops.gpu.launching import (
    chip,
    has_tensor_cores,
    launch,
    pdl_launch_dependents,
    pdl_wait,
)
from layerops.gpu.rows import as_rows
from layerops.gpu.sizes import blocks, power_of_two

_MOST_SPLITS = 32
_SUMMED = 64  # Outputs in one program of `sum_kernel`.


@triton.jit
def dequantize_kernel(
    Words: tl.tensor,
    Scales: tl.tensor,
    Zeros: tl.tensor,
    Out: tl.tensor,
    words: tl.tensor,
    group_size: tl.tensor,
    INPUTS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """A program's rows are all in one group."""
    program, across, down = tl.program_id(0), tl.cdiv(words, WORDS), tl.cdiv(group_size, INPUTS)
    group = (program // across // down).to(tl.int64)
    within = program // across % down * INPUTS + tl.arange(0, INPUTS)[:, None, None]
    word = program % across * WORDS + tl.arange(0, WORDS)[None, :, None]
    column = tl.arange(0, 8)[None, None, :]
    shift = column // 2 * 4 + column % 2 * 16
    ours, shared = (group * group_size + within) * words + word, group * words + word
    known = word < words
    inside = known & (within < group_size)
    levels = (tl.load(Words + ours, mask=inside) >> shift) & 15
    zeros = (tl.load(Zeros + shared, mask=known) >> shift) & 15
    scales = tl.load(Scales + 8 * shared + column, mask=known)
    tl.store(Out + 8 * ours + column, (levels - zeros).to(tl.float32) * scales, mask=inside)


@triton.jit
def _levels(halves: tl.tensor, NIBBLE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One nibble plus a constant: in the mantissa of 1024 or 128, it needs no conversion."""
    BASE: tl.constexpr = 0x6400 if tl.float16 == DTYPE else 0x4300
    if tl.float32 == DTYPE:
        levels = ((halves >> 4 * NIBBLE) & 15).to(DTYPE)
    elif is_cuda():  # Two at a time. The compiler would take them apart, at three times the work.
        levels = tl.inline_asm_elementwise(
            f"shr.u32 $0, $1, {4 * NIBBLE}; lop3.b32 $0, $0, 0xF000F, {BASE * 0x10001}, 0xEA;",
            *("=r,r", [halves], tl.uint16, True, 2),
        ).to(DTYPE, bitcast=True)
    else:
        levels = ((halves >> 4 * NIBBLE) & 15 | BASE).to(DTYPE, bitcast=True)
    return levels


@triton.jit
def _product(
    x: tl.tensor,
    halves: tl.tensor,
    zeros: tl.tensor,
    Scales: tl.tensor,
    known: tl.tensor,
    NIBBLE: tl.constexpr,
) -> tl.tensor:
    scales = tl.load(Scales + 2 * NIBBLE, mask=known)
    weight = _levels(halves, NIBBLE, x.dtype) - _levels(zeros, NIBBLE, x.dtype)[:, None]
    return tl.dot(weight, x, input_precision="ieee") * scales[:, None]


@triton.jit(do_not_specialize=["rows", "tiles", "span"])
def gemm_kernel(
    X: tl.tensor,
    Words: tl.tensor,
    Scales: tl.tensor,
    Zeros: tl.tensor,
    Out: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    words: tl.tensor,
    tiles: tl.tensor,
    span: tl.tensor,
    group_size: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Out[split] gets the sum over `span` tiles of inputs. A tile is all in one group."""
    pdl_launch_dependents()
    program, across, split = tl.program_id(0), tl.cdiv(8 * words, OUTPUTS), tl.program_id(1)
    row = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    half = program % across * (OUTPUTS // 4) + tl.arange(0, OUTPUTS // 4)
    known, lanes = half < 2 * words, tl.arange(0, INPUTS)
    Words = Words.to(tl.pointer_type(tl.uint16)) + half[:, None]
    Words += lanes[None, :].to(tl.int64) * 2 * words
    Zeros = Zeros.to(tl.pointer_type(tl.uint16)) + half
    Scales += half // 2 * 8 + half % 2
    X += row[None, :] * stride + lanes[:, None]

    down = tl.cdiv(group_size, INPUTS)
    first = tl.zeros([OUTPUTS // 4, ROWS], tl.float32)
    second, third, fourth = first, first, first
    for tile in range(split * span, min((split + 1) * span, tiles)):
        group, within = (tile // down).to(tl.int64), tile % down * INPUTS
        start = group * group_size + within
        inside = lanes < group_size - within
        halves = tl.load(Words + start * 2 * words, mask=known[:, None] & inside[None, :], other=0)
        x = tl.load(X + start, mask=(row[None, :] < rows) & inside[:, None], other=0.0)
        zeros = tl.load(Zeros + group * 2 * words, mask=known, other=0)
        Ours = Scales + group * 8 * words
        first += _product(x, halves, zeros, Ours, known, 0)
        second += _product(x, halves, zeros, Ours, known, 1)
        third += _product(x, halves, zeros, Ours, known, 2)
        fourth += _product(x, halves, zeros, Ours, known, 3)

    # From [word, half, row, nibble] to [row, word, nibble, half], which is the columns' order.
    y = tl.join(tl.join(first, third), tl.join(second, fourth)).reshape(OUTPUTS // 8, 2, ROWS, 4)
    y = y.permute(2, 0, 3, 1).reshape(ROWS, OUTPUTS)
    output = program % across * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    Out += (split * rows + row[:, None]) * 8 * words + output
    tl.store(Out, y, mask=(row[:, None] < rows) & (output < 8 * words))


@triton.jit(do_not_specialize=["splits"])
def sum_kernel(
    Parts: tl.tensor,
    Out: tl.tensor,
    size: tl.tensor,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In a fixed order, which atomics would not keep. Only a small output is ever split."""
    pdl_wait()
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    split = tl.arange(0, SPLITS)[:, None]
    parts = tl.load(Parts + split * size + at, mask=(split < splits) & (at < size), other=0.0)
    tl.store(Out + at, tl.sum(parts, 0), mask=at < size)


def awq_dequantize(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    block_inputs: int = 8,
    block_outputs: int = 512,
    warps: int = 2,
) -> Tensor:
    (inputs, words), (groups, outputs) = qweight.shape, scales.shape
    out = scales.new_empty((inputs, outputs))
    if out.numel():
        launch(
            dequantize_kernel,
            (
                groups * blocks(inputs // groups, block_inputs) * blocks(outputs, block_outputs),
                1,
                1,
            ),
            (qweight.contiguous(), scales.contiguous(), qzeros.contiguous(), out),
            (words, inputs // groups, block_inputs, block_outputs // 8),
            warps,
        )
    return out


@lru_cache(maxsize=1024)
def _settings(rows: int, group: int, itemsize: int, device: int) -> tuple[int, ...]:
    """The rows, outputs and inputs of a block, then warps, stages and waves."""
    if not has_tensor_cores(device, itemsize):
        return 8, 128, 16, 4, 2, 2
    stages = 3 if chip(device).has_deep_pipelines else 2
    if rows > 32:  # Each block of rows unpacks the whole weight again.
        return 64, 128, power_of_two(group, 32, 64), 4, stages, 1
    is_narrow = rows <= 8 and not torch.version.hip  # On AMD's matrix cores, 8 rows spill.
    return 8 if is_narrow else 16, 256, power_of_two(group, 32, 128), 4, stages, 2


def awq_gemm(
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    block_rows: int | None = None,
    block_outputs: int | None = None,
    block_inputs: int | None = None,
    warps: int | None = None,
    stages: int | None = None,
    waves: int | None = None,
) -> Tensor:
    """The inputs are split until each processor has `waves` programs."""
    (inputs, words), (groups, outputs) = qweight.shape, scales.shape
    out = x.new_empty((*x.shape[:-1], outputs))
    if (size := out.numel()) == 0 or inputs == 0:
        return out.zero_()
    rows, group, device = size // outputs, inputs // groups, x.get_device()
    usual = _settings(rows, group, x.itemsize, device)
    tile = block_rows or usual[0], block_outputs or usual[1], block_inputs or usual[2]
    programs, tiles = (
        blocks(rows, tile[0]) * blocks(outputs, tile[1]),
        groups * blocks(group, tile[2]),
    )
    wanted = (waves or usual[5]) * chip(device).processors // programs
    span = blocks(tiles, max(1, min(wanted, _MOST_SPLITS)))
    splits, (x, stride) = blocks(tiles, span), as_rows(x)
    parts = out if splits == 1 else x.new_empty(splits * size, dtype=torch.float32)
    launch(
        gemm_kernel,
        (programs, splits, 1),
        (x, qweight.contiguous(), scales.contiguous(), qzeros.contiguous(), parts),
        (stride, rows, words, tiles, span, group, *tile),
        warps or usual[3],
        stages or usual[4],
    )
    if splits > 1:
        grid, numbers = (blocks(size, _SUMMED), 1, 1), (size, splits, _MOST_SPLITS, _SUMMED)
        launch(sum_kernel, grid, (parts, out), numbers, warps=2, pdl=True)
    return out
