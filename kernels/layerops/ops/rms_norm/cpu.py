"""The RMS norms on the CPU. A `try_` function gives None unless all is valid and compiled."""

from functools import partial

from torch import Tensor, empty_like

from layerops.cpu.norms import FUSED_ADD, GEMMA, RMS, kernels, launch

_PLAIN, _GEMMA, _FUSED = map(kernels, (RMS, GEMMA, FUSED_ADD))
into_rms_norm = partial(launch, _PLAIN.table, RMS)
into_gemma_rms_norm = partial(launch, _GEMMA.table, GEMMA)


def try_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    out = empty_like(x)
    is_done = launch(_PLAIN.table, RMS, out._cdata, 0, x._cdata, 0, weight._cdata, eps)
    return out if is_done else None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _PLAIN.run(try_rms_norm, x, weight, x, weight, eps) if x.numel() else empty_like(x)


def try_gemma_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    out = empty_like(x)
    is_done = launch(_GEMMA.table, GEMMA, out._cdata, 0, x._cdata, 0, weight._cdata, eps)
    return out if is_done else None


def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _GEMMA.run(try_gemma_rms_norm, x, weight, x, weight, eps) if x.numel() else empty_like(x)


def try_fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor] | None:
    out, sums = empty_like(x), empty_like(x)
    other, table = residual._cdata, _FUSED.table
    if launch(table, FUSED_ADD, out._cdata, sums._cdata, x._cdata, other, weight._cdata, eps):
        return out, sums
    return None


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    if x.numel() == 0:
        return empty_like(x), empty_like(x)
    return _FUSED.run(try_fused_add_rms_norm, x, weight, x, residual, weight, eps)
