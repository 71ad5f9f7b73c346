"""LayerNorm over the last dimension."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from layerops.ops.arguments import require_float, require_norm, require_shape
from layerops.ops.rms_norm.spec import RMS_NORM, normalized
from layerops.spec import Cost, widened


def _standardized(x: Tensor, eps: float) -> Tensor:
    h = widened(x)
    return normalized(h - h.mean(-1, keepdim=True), eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """weight * (x - mean) / sqrt(variance + eps) + bias, in the dtype of `x`."""
    return (_standardized(x, eps) * weight + bias).to(x.dtype)


def _validate(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    require_norm(x, weight, eps)
    require_float("bias", bias)
    require_shape("bias", bias, weight.shape, x)


SPECS = (
    replace(
        RMS_NORM,
        reference=layer_norm,
        validate=_validate,
        inputs=lambda make, rows, width, eps: (
            make.rows(rows, width),
            make.weight(width, mean=1, std=0.5),
            make.weight(width, std=0.5),
            eps,
        ),
        cost=lambda itemsize, rows, width, eps: Cost(
            (2 * rows + 2) * width * itemsize, 7 * rows * width
        ),
        roundings=(lambda x, weight, bias, eps: _standardized(x, eps).to(x.dtype) * weight + bias,),
        aten=lambda x, weight, bias, eps: F.layer_norm(x, weight.shape, weight, bias, eps),
    ),
)
