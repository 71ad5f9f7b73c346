"""LayerNorm on the CPU."""

from torch import Tensor, empty_like

from layerops.cpu.norms import LAYER, kernels, launch

_KERNELS = kernels(LAYER)


def try_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor | None:
    out = empty_like(x)
    if launch(_KERNELS.table, LAYER, out._cdata, 0, x._cdata, bias._cdata, weight._cdata, eps):
        return out
    return None


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    if x.numel() == 0:
        return empty_like(x)
    if weight.dtype != bias.dtype:
        weight, bias = weight.float(), bias.float()
    return _KERNELS.run(try_layer_norm, x, weight, x, weight, bias, eps)
