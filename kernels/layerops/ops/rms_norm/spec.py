"""RMSNorm as Llama and Gemma define it, and fused with the residual sum before it."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from layerops.ops.arguments import require_like, require_norm
from layerops.spec import ROWS, TIMED_ROWS, WIDTH, Cost, Spec, widened


def normalized(x: Tensor, eps: float) -> Tensor:
    h = widened(x)
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x²) + eps) over the last dimension, in the dtype of `x`."""
    return (weight * normalized(x, eps).to(x.dtype)).to(x.dtype)


def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm scaled by 1 + weight, which is formed in float32."""
    return (normalized(x, eps) * (1 + widened(weight))).to(x.dtype)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """RMSNorm of x + residual, and that sum, which is the next residual."""
    total = widened(x) + widened(residual)
    return (weight * normalized(total, eps).to(x.dtype)).to(x.dtype), total.to(x.dtype)


def _require_fused(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    require_norm(x, weight, eps)
    require_like("residual", residual, x.shape, x)


# The other norms differ from it in a few fields.
RMS_NORM = Spec(
    reference=rms_norm,
    validate=require_norm,
    dims={"rows": ROWS, "width": WIDTH},
    options={"eps": (1e-5, 1e-6, 1e-2)},
    inputs=lambda make, rows, width, eps, weight_mean=1: (
        make.rows(rows, width),
        make.weight(width, mean=weight_mean, std=0.5),
        eps,
    ),
    cost=lambda itemsize, rows, width, eps: Cost(
        (2 * rows + 1) * width * itemsize, 4 * rows * width
    ),
    rowwise=1,
    timed=TIMED_ROWS,
)
SPECS = (
    replace(RMS_NORM, aten=lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps)),
    replace(RMS_NORM, reference=gemma_rms_norm, inputs=partial(RMS_NORM.inputs, weight_mean=0)),
    replace(
        RMS_NORM,
        reference=fused_add_rms_norm,
        validate=_require_fused,
        inputs=lambda make, rows, width, eps: (
            make.rows(rows, width),
            make.rows(rows, width),
            make.weight(width, mean=1, std=0.5),
            eps,
        ),
        cost=lambda itemsize, rows, width, eps: Cost(
            (4 * rows + 1) * width * itemsize, 5 * rows * width
        ),
        rowwise=2,
        roundings=(
            lambda x, residual, weight, eps: (rms_norm(x + residual, weight, eps), x + residual),
        ),
    ),
)
