"""RMSNorm in Triton: one program a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# A wider row would spill from the registers, so it is read twice, in blocks.
_WIDEST_BLOCK = 8192


@triton.jit
def rms_norm_kernel(
    X: tl.tensor,
    W: tl.tensor,
    Out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    ONE_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)  # Offsets pass 2**31 in long contexts.
    X += row * stride
    Out += row * width
    lanes = tl.arange(0, BLOCK)
    first = tl.load(X + lanes, mask=lanes < width, other=0.0).to(tl.float32)
    squares = first * first
    if not ONE_BLOCK:
        for start in range(BLOCK, width, BLOCK):
            x = tl.load(X + start + lanes, mask=start + lanes < width, other=0.0).to(tl.float32)
            squares += x * x
    scale = tl.rsqrt(tl.sum(squares) / width + tl.cast(eps, tl.float32))
    _write_scaled(first, scale, W, Out, lanes, width)
    if not ONE_BLOCK:
        for start in range(BLOCK, width, BLOCK):
            x = tl.load(X + start + lanes, mask=start + lanes < width).to(tl.float32)
            _write_scaled(x, scale, W, Out, start + lanes, width)


@triton.jit
def _write_scaled(
    x: tl.tensor,
    scale: tl.tensor,
    W: tl.tensor,
    Out: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> None:
    weight = tl.load(W + columns, mask=columns < width).to(tl.float32)
    tl.store(Out + columns, x * scale * weight, mask=columns < width)


def rms_norm(x: Tensor, weight: Tensor, eps: float, warps: int | None = None) -> Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if x.numel() == 0:
        return out
    width = x.shape[-1]
    rows = x.reshape(-1, width)
    if rows.stride(1) != 1:
        rows = rows.contiguous()
    block = min(triton.next_power_of_2(width), _WIDEST_BLOCK)
    with torch.cuda.device(x.device):
        rms_norm_kernel[(len(rows),)](
            rows,
            weight.contiguous(),
            out,
            rows.stride(0),
            width,
            float(eps),
            BLOCK=block,
            ONE_BLOCK=width <= block,
            num_warps=warps or min(max(block // 512, 1), 16),
        )
    return out
