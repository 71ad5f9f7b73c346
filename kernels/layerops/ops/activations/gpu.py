"""Every activation on a GPU, plain or gated, by one kernel. `block` and `warps` can be tuned."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from layerops.gpu.launching import launch
from layerops.gpu.rows import as_rows
from layerops.gpu.sizes import blocks


@triton.jit
def activation_kernel(
    X: tl.tensor,
    Out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    FORMULA: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # One axis for rows and blocks alike: the others stop at 65,535.
    program, across = tl.program_id(0), tl.cdiv(width, BLOCK)
    row = (program // across).to(tl.int64)
    columns = (program % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    X += row * stride + columns
    x = tl.load(X, mask=inside).to(tl.float32)
    if FORMULA == "exact gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FORMULA == "tanh gelu":  # (1 + tanh(y)) / 2 = sigmoid(2 y).
        y = x * tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    else:
        y = x * tl.sigmoid(x if FORMULA == "silu" else 1.702 * x)
    if GATED:
        y *= tl.load(X + width, mask=inside).to(tl.float32)
    tl.store(Out + row * width + columns, y, mask=inside)


def _activate(formula: str, is_gated: bool, x: Tensor, block: int = 1024, warps: int = 4) -> Tensor:
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2) if is_gated else x.shape)
    if x.numel() == 0:
        return out
    width = out.numel() if x.is_contiguous() and not is_gated else out.shape[-1]
    x, stride = as_rows(x)
    grid = out.numel() // width * blocks(width, block), 1, 1
    launch(activation_kernel, grid, (x, out), (stride, width, formula, is_gated, block), warps)
    return out


silu_and_mul = partial(_activate, "silu", True)
gelu_and_mul = partial(_activate, "exact gelu", True)
gelu_tanh_and_mul = partial(_activate, "tanh gelu", True)
gelu_new = gelu_fast = partial(_activate, "tanh gelu", False)
quick_gelu = partial(_activate, "quick gelu", False)
