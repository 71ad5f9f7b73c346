"""The RMS norms on a GPU. `warps` is there to be tuned."""

from torch import Tensor

from layerops.gpu.norms import norm


def rms_norm(x: Tensor, weight: Tensor, eps: float, warps: int | None = None) -> Tensor:
    return norm(x, weight, eps, warps)


def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float, warps: int | None = None) -> Tensor:
    return norm(x, weight, eps, warps, adds_one=True)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, warps: int | None = None
) -> tuple[Tensor, Tensor]:
    sums = x.new_empty(x.shape)
    return norm(x, weight, eps, warps, residual, sums), sums
