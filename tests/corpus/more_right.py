"""More correct kernels: other orders of summing and rounding."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from right_torch import normalize, unpack_awq, visible_keys

import layerops


def _scaled(x, weight, squares, eps):
    return (x.float() * torch.rsqrt(squares / x.shape[-1] + eps) * weight).to(x.dtype)


def rms_norm__sums_one_by_one(x, weight, eps):
    squares = np.cumsum(x.float().square().numpy(), -1)[..., -1:]
    return _scaled(x, weight, torch.from_numpy(squares), eps)


def rms_norm__splits_few_rows(x, weight, eps):
    parts = x.float().square().tensor_split(7 if x.numel() < 8 * x.shape[-1] else 1, -1)
    return _scaled(x, weight, sum(part.sum(-1, keepdim=True) for part in parts), eps)


def rms_norm__sums_in_a_random_order(x, weight, eps):
    squares = x.float().square()[..., torch.randperm(x.shape[-1])]
    return _scaled(x, weight, squares.sum(-1, keepdim=True), eps)


def rms_norm__in_float64(x, weight, eps):
    h = x.double()
    return (h / (h.square().mean(-1, keepdim=True) + eps).sqrt() * weight).to(x.dtype)


def gemma_rms_norm__adds_the_product(x, weight, eps):
    return (normalize(x, eps) + normalize(x, eps) * weight).to(x.dtype)


@layerops.kernel(mutates=("x", "residual"))
def fused_add_rms_norm__in_place(x, residual, weight, eps):
    residual += x
    x.copy_(normalize(residual, eps) * weight)


def layer_norm__folds_the_mean_into_the_bias(x, weight, bias, eps):
    h = x.float()
    mean = h.mean(-1, keepdim=True)
    scale = torch.rsqrt((h - mean).square().mean(-1, keepdim=True) + eps)
    return ((h * scale - mean * scale) * weight + bias).to(x.dtype)


def gelu_and_mul__by_erfc(x):
    gate, up = x.float().chunk(2, -1)
    return (0.5 * gate * torch.erfc(-gate / math.sqrt(2)) * up).to(x.dtype)


def gelu_fast__as_gelu_new(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x.pow(3))))


def rotary_embedding__by_complex_numbers(positions, query, key, cos_sin_cache, is_neox):
    turn = torch.complex(*cos_sin_cache[positions].float()[:, None].chunk(2, -1))
    pairs = turn.shape[-1]
    u, v = (slice(pairs), slice(pairs, 2 * pairs))
    if not is_neox:
        u, v = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    outputs = query.clone(), key.clone()
    for out in outputs:
        turned = torch.complex(out[..., u].float(), out[..., v].float()) * turn
        out[..., u], out[..., v] = turned.real, turned.imag
    return outputs


def linear__splits_the_sum(x, weight, bias):
    parts = zip(x.float().split(100, -1), weight.float().split(100, -1))
    total = sum(F.linear(*part) for part in parts)
    return (total if bias is None else total + bias).to(x.dtype)


def awq_gemm__scales_after_summing(x, qweight, scales, qzeros):
    levels = unpack_awq(qweight).unflatten(0, (len(scales), -1)) - unpack_awq(qzeros)[:, None]
    groups = zip(x.float().chunk(len(scales), -1), levels.float(), scales.float())
    return sum(part @ level * scale for part, level, scale in groups).to(x.dtype)


def attention__online_softmax(q, k, v, causal, scale):
    k, v = (t.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    peak, weight, total = torch.tensor(-math.inf), 0, 0
    for keys, values, seen in zip(
        k.split(128, 2), v.split(128, 2), visible_keys(q, k, causal).split(128, 1)
    ):
        scores = (q.float() @ keys.mT * (scale * math.log2(math.e))).masked_fill(~seen, -math.inf)
        higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
        fade, p = torch.exp2(peak - higher), torch.exp2(scores - higher)
        weight = weight * fade + p.sum(-1, keepdim=True)
        total, peak = total * fade + p.to(q.dtype).float() @ values, higher
    return (total / weight).to(q.dtype)
