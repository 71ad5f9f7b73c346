"""The Triton kernel of every norm: one program a row."""

import triton
import triton.language as tl
from torch import Tensor

from layerops.gpu.launching import launch
from layerops.gpu.rows import as_rows
from layerops.gpu.sizes import power_of_two

# A wider row would spill from the registers, so it is read again, in blocks.
_WIDEST_BLOCK = 8192


@triton.jit
def _read(X: tl.tensor, Residual: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    x = tl.load(X + columns, mask=columns < width, other=0.0).to(tl.float32)
    if Residual is not None:
        x += tl.load(Residual + columns, mask=columns < width, other=0.0).to(tl.float32)
    return x


@triton.jit
def _parameters(
    W: tl.tensor, Bias: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    weight = tl.load(W + columns, mask=inside)
    return weight, 0.0 if Bias is None else tl.load(Bias + columns, mask=inside)


@triton.jit
def norm_kernel(
    X: tl.tensor,
    Residual: tl.tensor,
    W: tl.tensor,
    Bias: tl.tensor,
    Out: tl.tensor,
    Sums: tl.tensor,
    stride: tl.tensor,
    residual_stride: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ADDS_ONE: tl.constexpr,
    BLOCK: tl.constexpr,
    ONE_BLOCK: tl.constexpr,
) -> None:
    """With a bias it is LayerNorm, and subtracts the mean. A row of one block is read once."""
    row = tl.program_id(0).to(tl.int64)  # Offsets pass 2**31 in long contexts.
    X += row * stride
    if Residual is not None:
        Residual += row * residual_stride
    lanes = tl.arange(0, BLOCK)
    end = BLOCK if ONE_BLOCK else width
    if ONE_BLOCK:  # All at once, so that the waits for memory overlap.
        only = _read(X, Residual, lanes, width)
        weight, bias = _parameters(W, Bias, lanes, lanes < width)

    mean = 0.0
    if Bias is not None:
        total = tl.zeros([BLOCK], tl.float32)
        for start in range(0, end, BLOCK):
            total += only if ONE_BLOCK else _read(X, Residual, start + lanes, width)
        mean = tl.sum(total) / width
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, end, BLOCK):
        x = only if ONE_BLOCK else _read(X, Residual, start + lanes, width)
        if Bias is not None:
            x = tl.where(start + lanes < width, x - mean, 0.0)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares) / width + tl.cast(eps, tl.float32))

    for start in range(0, end, BLOCK):
        columns = start + lanes
        inside = columns < width
        x = only if ONE_BLOCK else _read(X, Residual, columns, width)
        if not ONE_BLOCK:
            weight, bias = _parameters(W, Bias, columns, inside)
        y = (x - mean) * scale * (1 + weight.to(tl.float32) if ADDS_ONE else weight)
        if Bias is not None:
            y += bias
        if Residual is not None:
            tl.store(Sums + row * width + columns, x, mask=inside)
        tl.store(Out + row * width + columns, y, mask=inside)


def norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    warps: int | None,
    residual: Tensor | None = None,
    sums: Tensor | None = None,
    bias: Tensor | None = None,
    adds_one: bool = False,
) -> Tensor:
    out = x.new_empty(x.shape)
    if x.numel() == 0:
        return out
    (x, stride), width = as_rows(x), x.shape[-1]
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    block = power_of_two(width, 64) if width <= _WIDEST_BLOCK else _WIDEST_BLOCK // 2
    launch(
        norm_kernel,
        (x.numel() // width, 1, 1),
        (x, residual, weight.contiguous(), None if bias is None else bias.contiguous(), out, sums),
        (stride, residual_stride, width, float(eps), adds_one, block, width <= block),
        warps or min(max(block // 512, 1), 16),
    )
    return out


"""The RMS norms on a GPU. `warps` is there to be tuned."""

from torch import Tensor



def rms_norm(x: Tensor, weight: Tensor, eps: float, warps: int | None = None) -> Tensor:
    return norm(x, weight, eps, warps)


def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float, warps: int | None = None) -> Tensor:
    return norm(x, weight, eps, warps, adds_one=True)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, warps: int | None = None
) -> tuple[Tensor, Tensor]:
    sums = x.new_empty(x.shape)
    return norm(x, weight, eps, warps, residual, sums), sums
