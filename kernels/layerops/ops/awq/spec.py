"""AWQ's checkpoint layout: K inputs in groups of G, N outputs packed eight to an int32."""

from typing import Any

import torch
from torch import Tensor

from layerops.ops.arguments import require_float, require_shape
from layerops.spec import Cost, Dim, InputFactory, Spec, widened

NIBBLE_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)


def unpacked(words: Tensor) -> Tensor:
    return torch.stack([(words >> 4 * nibble) & 15 for nibble in NIBBLE_OF_COLUMN], -1).flatten(1)


def awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    """The weight[K, N]: (q - zero) * scale, in the dtype of `scales`."""
    levels = unpacked(qweight).unflatten(0, (scales.shape[0], -1)) - unpacked(qzeros)[:, None]
    return (levels * scales[:, None]).flatten(0, 1)


def awq_gemm(x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    """x[..., K] times the dequantised weight[K, N], summed in float32."""
    return (widened(x) @ widened(awq_dequantize(qweight, scales, qzeros))).to(x.dtype)


def _require_weight(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> None:
    require_float("scales", scales, 2)
    groups, outputs = scales.shape
    for name, words in (("qweight", qweight), ("qzeros", qzeros)):
        if words.dtype != torch.int32 or words.ndim != 2:
            raise TypeError(f"{name} must be an int32 matrix, not {words.ndim}-D {words.dtype}")
    if outputs % 8:
        raise ValueError(f"scales must have a multiple of 8 columns, not {outputs}")
    if groups == 0 or qweight.shape[0] % groups:
        raise ValueError(f"{qweight.shape[0]} rows of qweight do not split into {groups} groups")
    require_shape("qweight", qweight, (qweight.shape[0], outputs // 8), scales)
    require_shape("qzeros", qzeros, (groups, outputs // 8), scales)


def _require_product(x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> None:
    _require_weight(qweight, scales, qzeros)
    require_float("x", x)
    require_shape("x", x, (*x.shape[:-1], qweight.shape[0]), scales)
    if x.dtype != scales.dtype:
        raise TypeError(f"x is {x.dtype}, but scales is {scales.dtype}")


def _group_count(inputs: int, group: int) -> int:
    return 1 if group == -1 else inputs // group


def _weight(make: InputFactory, inputs: int, outputs: int, group: int) -> tuple[Tensor, ...]:
    groups = _group_count(inputs, group)

    def words(rows: int) -> Tensor:
        return make.integers(rows, outputs // 8, low=-(2**31), high=2**31, dtype=torch.int32)

    return words(inputs), make.weight(groups, outputs, mean=0.01, std=0.003), words(groups)


def _weight_bytes(itemsize: int, inputs: int, outputs: int, group: int) -> int:
    groups = _group_count(inputs, group)
    return (inputs + groups) * outputs // 2 + groups * outputs * itemsize


_WEIGHT_DIMS = {
    "inputs": Dim(256, (32, 64, 96, 128, 384, 576, 1152, 4096, 11_008), step=32),
    "outputs": Dim(328, (8, 16, 24, 64, 136, 1024, 4104), step=8),
}
_SHARED: dict[str, Any] = {
    "options": {"group": (32, 64, 128, -1)},  # -1 is one group for a whole column.
    "allows": lambda inputs, group, **_: inputs % group == 0,
}
_TIMED = tuple(
    {"inputs": inputs, "outputs": outputs, "group": 128}
    for inputs, outputs in ((896, 4864), (4096, 4096), (4096, 14_336), (14_336, 4096))
)

SPECS = (
    Spec(
        reference=awq_dequantize,
        validate=_require_weight,
        dims=_WEIGHT_DIMS,
        inputs=_weight,
        cost=lambda itemsize, inputs, outputs, group: Cost(
            _weight_bytes(itemsize, inputs, outputs, group) + inputs * outputs * itemsize,
            2 * inputs * outputs,
        ),
        timed=_TIMED,
        **_SHARED,
    ),
    Spec(
        reference=awq_gemm,
        validate=_require_product,
        dims={"rows": Dim(13, (0, 1, 2, 3, 4, 16, 33, 257, 70_000), is_batch=True), **_WEIGHT_DIMS},
        inputs=lambda make, rows, inputs, outputs, group: (
            make.rows(rows, inputs),
            *_weight(make, inputs, outputs, group),
        ),
        cost=lambda itemsize, rows, inputs, outputs, group: Cost(
            _weight_bytes(itemsize, inputs, outputs, group) + rows * (inputs + outputs) * itemsize,
            2 * (rows + 1) * inputs * outputs,
        ),
        timed=tuple({"rows": rows, **weight} for rows in (1, 4) for weight in _TIMED),
        rowwise=1,
        **_SHARED,
    ),
)
