"""A skinny GEMM on a GPU: each program streams a few rows of the weight, once."""

from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from layerops.gpu.launching import chip, has_tensor_cores, launch
from layerops.gpu.rows import as_rows
from layerops.gpu.sizes import blocks

_MATRIX_ROWS = tl.constexpr(8)  # The fewest that the matrix units take.


@triton.jit
def _on_tensor_cores(
    X: tl.tensor,
    W: tl.tensor,
    is_row: tl.tensor,
    is_output: tl.tensor,
    inputs: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([W.shape[0], X.shape[0]], tl.float32)
    for start in range(0, inputs, INPUTS):
        at = start + tl.arange(0, INPUTS)[None, :]
        weight = tl.load(W[:, None] + at, mask=is_output[:, None] & (at < inputs), other=0.0)
        x = tl.load(X[:, None] + at, mask=is_row[:, None] & (at < inputs), other=0.0)
        sums = tl.dot(weight, x.T, sums, input_precision="ieee")
    return sums.T


@triton.jit
def _lane_by_lane(
    X: tl.tensor,
    W: tl.tensor,
    is_row: tl.tensor,
    is_output: tl.tensor,
    inputs: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    X, is_row = X[:, None, None], is_row[:, None, None]
    W, is_output = W[None, :, None], is_output[None, :, None]
    sums = tl.zeros([X.shape[0], W.shape[1], INPUTS], tl.float32)
    for start in range(0, inputs, INPUTS):
        at = start + tl.arange(0, INPUTS)[None, None, :]
        weight = tl.load(W + at, mask=is_output & (at < inputs), other=0.0)
        x = tl.load(X + at, mask=is_row & (at < inputs), other=0.0)
        sums += x.to(tl.float32) * weight
    return tl.sum(sums, 2)


@triton.jit(do_not_specialize=["rows", "outputs"])
def linear_kernel(
    X: tl.tensor,
    W: tl.tensor,
    Bias: tl.tensor,
    Out: tl.tensor,
    stride: tl.tensor,
    weight_stride: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    program, across = tl.program_id(0), tl.cdiv(outputs, OUTPUTS)
    row = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    output = (program % across).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    if Bias is not None:
        bias = tl.load(Bias + output, mask=output < outputs)
    X += row * stride
    W += output * weight_stride
    if ROWS >= _MATRIX_ROWS:
        y = _on_tensor_cores(X, W, row < rows, output < outputs, inputs, INPUTS)
    else:
        y = _lane_by_lane(X, W, row < rows, output < outputs, inputs, INPUTS)
    if Bias is not None:
        y += bias[None, :]
    row, output = row[:, None], output[None, :]
    tl.store(Out + row * outputs + output, y, mask=(row < rows) & (output < outputs))


@lru_cache(maxsize=1024)
def _settings(rows: int, itemsize: int, device: int) -> tuple[int, ...]:
    """The rows, outputs and inputs of a block, then warps and stages."""
    is_on_units = has_tensor_cores(device, itemsize)
    if rows == 1 or (rows <= 4 and not is_on_units):
        return 1 if rows == 1 else 4, 4 if rows == 1 else 2, 2048 // itemsize, 4, 1
    return 16, 32, 256 if is_on_units else 128, 4, 4 if chip(device).has_deep_pipelines else 2


def prefers_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """While reading the weight is all the work. Matrix units keep it so for more rows."""
    most_rows = 16 if has_tensor_cores(x.get_device(), x.itemsize) else 4
    return x.numel() <= most_rows * x.shape[-1] and weight.stride(1) == 1


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    block_rows: int | None = None,
    block_outputs: int | None = None,
    block_inputs: int | None = None,
    warps: int | None = None,
    stages: int | None = None,
) -> Tensor:
    outputs, inputs = weight.shape
    out = x.new_empty((*x.shape[:-1], outputs))
    if out.numel() == 0:
        return out
    rows, (x, stride), (weight, weight_stride) = out.numel() // outputs, as_rows(x), as_rows(weight)
    usual = _settings(rows, x.itemsize, x.get_device())
    tile = block_rows or usual[0], block_outputs or usual[1], block_inputs or usual[2]
    launch(
        linear_kernel,
        (blocks(rows, tile[0]) * blocks(outputs, tile[1]), 1, 1),
        (x, weight, None if bias is None else bias.contiguous(), out),
        (stride, weight_stride, rows, inputs, outputs, *tile),
        warps or usual[3],
        stages or usual[4],
    )
    return out
