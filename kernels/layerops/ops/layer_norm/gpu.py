"""LayerNorm on a GPU. `warps` is there to be tuned."""

from torch import Tensor

from layerops.gpu.norms import norm


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, warps: int | None = None
) -> Tensor:
    return norm(x, weight, eps, warps, bias=bias)
