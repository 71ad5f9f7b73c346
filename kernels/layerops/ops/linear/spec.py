"""A linear layer, with `nn.Linear`'s weight layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layerops.ops.arguments import require_float, require_like
from layerops.spec import Cost, Dim, Spec, widened


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x[..., K] times the transpose of weight[N, K], plus bias[N], summed in float32."""
    return F.linear(x, weight, bias)


def _rounds_before_bias(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = (widened(x) @ widened(weight).mT).to(x.dtype)
    return product if bias is None else product + bias


def _starts_from_bias(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As BLAS does with a transposed weight: each few terms are rounded at the bias's size."""
    total: Tensor | int = 0 if bias is None else widened(bias)
    for part, columns in zip(widened(x).split(8, -1), widened(weight).split(8, -1)):
        total = total + part @ columns.mT
    return torch.as_tensor(total).to(x.dtype)


def _validate(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    require_float("x", x)
    require_float("weight", weight, 2)
    require_like("weight", weight, (weight.shape[0], x.shape[-1]), x)
    if bias is not None:
        require_like("bias", bias, weight.shape[:1], x)


# Inputs and outputs in SmolLM2-135M, Llama 3.2 1B and Llama 3.1 8B.
_LAYERS = ((576, 576), (1536, 576), (2048, 8192), (4096, 4096), (4096, 14_336))

SPECS = (
    Spec(
        reference=linear,
        validate=_validate,
        dims={
            "rows": Dim(9, (0, 1, 2, 3, 4, 5, 8, 16, 17, 65, 257, 70_000), is_batch=True),
            "inputs": Dim(192, (1, 3, 8, 31, 64, 100, 576, 1025, 4096, 8193, 14_336)),
            "outputs": Dim(480, (1, 2, 7, 8, 33, 64, 129, 1536, 4097, 70_000)),
        },
        options={"bias": (False, True)},
        inputs=lambda make, rows, inputs, outputs, bias: (
            make.rows(rows, inputs),
            make.weight(outputs, inputs, std=inputs**-0.5),
            make.weight(outputs) if bias else None,
        ),
        cost=lambda itemsize, rows, inputs, outputs, bias: Cost(
            (rows * inputs + outputs * (inputs + rows + bias)) * itemsize,
            2 * rows * inputs * outputs,
        ),
        timed=tuple(
            {"rows": rows, "inputs": inputs, "outputs": outputs}
            for rows in (1, 4, 16)
            for inputs, outputs in _LAYERS
        ),
        rowwise=1,
        roundings=(_rounds_before_bias, _starts_from_bias),
    ),
)
