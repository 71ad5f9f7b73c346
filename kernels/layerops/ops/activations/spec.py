"""Activations as vLLM defines them. In a gated one, the gate is the first half of a row."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from layerops.ops.arguments import require_float
from layerops.spec import ROWS, WIDTH, Cost, Spec, timed_rows, widened


def _gated(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    width = x.shape[-1] // 2
    return activation(widened(x[..., :width])).to(x.dtype) * x[..., width:]


def silu_and_mul(x: Tensor) -> Tensor:
    """gate * sigmoid(gate) * up."""
    return _gated(lambda gate: gate * torch.sigmoid(gate), x)


def gelu_and_mul(x: Tensor) -> Tensor:
    """The exact GELU of the gate, times up."""
    return _gated(lambda gate: 0.5 * gate * (1 + torch.erf(gate / math.sqrt(2))), x)


def gelu_tanh_and_mul(x: Tensor) -> Tensor:
    """`gelu_new` of the gate, computed in float32, times up."""
    return _gated(gelu_new, x)


def gelu_new(x: Tensor) -> Tensor:
    """GELU by its tanh approximation, as in GPT-2."""
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def gelu_fast(x: Tensor) -> Tensor:
    """The same approximation, factored."""
    return 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))


def quick_gelu(x: Tensor) -> Tensor:
    """x * sigmoid(1.702 x), as in CLIP."""
    return x * torch.sigmoid(1.702 * x)


def _require_halves(x: Tensor) -> None:
    require_float("x", x)
    if x.shape[-1] % 2:
        raise ValueError(f"x holds a gate and an up half, so its width cannot be {x.shape[-1]}")


def _spec(
    reference: Callable[[Tensor], Tensor],
    halves: int,
    aten: Callable[[Tensor], Tensor] | None = None,
) -> Spec:
    return Spec(
        reference=reference,
        validate=_require_halves if halves == 2 else lambda x: require_float("x", x),
        dims={"rows": ROWS, "width": WIDTH},
        inputs=lambda make, rows, width: (make.rows(rows, halves * width),),
        cost=lambda itemsize, rows, width: Cost(
            (halves + 1) * rows * width * itemsize, 8 * rows * width
        ),
        timed=timed_rows(1536, 3001, 14_336),
        rowwise=1,
        aten=aten,
    )


def _times_up(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: activation(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]


def _aten_gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


SPECS = (
    _spec(silu_and_mul, 2, _times_up(F.silu)),
    _spec(gelu_and_mul, 2, _times_up(F.gelu)),
    _spec(gelu_tanh_and_mul, 2, _times_up(_aten_gelu_tanh)),
    _spec(gelu_new, 1, _aten_gelu_tanh),
    _spec(gelu_fast, 1, _aten_gelu_tanh),
    _spec(quick_gelu, 1),
)
