from layerops.spec import widened
from torch import Tensor
import torch


def normalized(x: Tensor, eps: float) -> Tensor:
    h = widened(x)
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x²) + eps) over the last dimension, in the dtype of `x`."""
    return (weight * normalized(x, eps).to(x.dtype)).to(x.dtype)
