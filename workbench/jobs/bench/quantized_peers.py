"""What else could run an AWQ layer. Each gets the weight in its own layout, ahead of the timing."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from layerops.ops.awq.spec import awq_dequantize, unpacked


def dense(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Callable[..., Tensor]:
    """The layer as it was before it was quantised."""
    weight = awq_dequantize(qweight, scales, qzeros).T.contiguous()
    return lambda x, *_: F.linear(x, weight)


def int4(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Callable[..., Tensor]:
    """torch's own 4-bit product, whose weight is (q - 8) * scale + offset."""
    levels, group = unpacked(qweight).T.contiguous(), len(qweight) // len(scales)
    terms = torch.stack((scales, (8 - unpacked(qzeros)) * scales), -1)
    if qweight.is_cpu:
        weight = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, 1)
        product = torch.ops.aten._weight_int4pack_mm_for_cpu.default
    else:
        pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).to(torch.uint8)
        weight = torch.ops.aten._convert_weight_to_int4pack(pairs, 8)
        product = torch.ops.aten._weight_int4pack_mm.default
    return lambda x, *_: product(x, weight, group, terms)
