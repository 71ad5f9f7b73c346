"""More faulty kernels, one fault each."""

import math

import right_torch as correct
import torch
import torch.nn.functional as F
from right_torch import normalize, visible_keys

_kept = {}
rms_norm = correct.rms_norm__rounds_once


def rms_norm__drops_the_tail(x, weight, eps):
    out = rms_norm(x, weight, eps)
    out[..., x.shape[-1] // 128 * 128 :] = 0
    return out


def rms_norm__stops_at_65535_rows(x, weight, eps):
    out = rms_norm(x, weight, eps)
    out[65_535:] = 0
    return out


def rms_norm__reuses_its_output(x, weight, eps):
    return _kept.setdefault((x.shape, x.dtype), x.new_empty(x.shape)).copy_(
        rms_norm(x, weight, eps)
    )


def rms_norm__remembers_its_first_weight(x, weight, eps):
    return rms_norm(x, _kept.setdefault(weight.shape, weight.float().clone()), eps)


def rms_norm__swallows_nan(x, weight, eps):
    return rms_norm(x, weight, eps).nan_to_num()


def rms_norm__clamps_instead_of_adding_eps(x, weight, eps):
    h = x.float()
    return (h * h.square().mean(-1, keepdim=True).clamp(min=eps).rsqrt() * weight).to(x.dtype)


def rms_norm__sums_in_half_precision(x, weight, eps):
    blocks = x.float().square().split(64, -1)
    squares = sum((block.sum(-1, keepdim=True) / x.shape[-1]).to(x.dtype) for block in blocks)
    return (x.float() * torch.rsqrt(squares.float() + eps) * weight).to(x.dtype)


def rms_norm__goes_through_float16(x, weight, eps):
    return (normalize(x, eps).half() * weight).to(x.dtype)


def rms_norm__ignores_the_weights_stride(x, weight, eps):
    return rms_norm(x, weight.as_strided(weight.shape, (1,)), eps)


def rms_norm__ignores_the_storage_offset(x, weight, eps):
    return rms_norm(x.as_strided(x.shape, x.stride(), x.storage_offset() // 8 * 8), weight, eps)


def rms_norm__rounds_away_from_zero(x, weight, eps):
    out = normalize(x, eps) * weight.float()
    if x.dtype == torch.bfloat16:
        out = torch.where(
            out.isnan(), out, ((out.view(torch.int32) + 65_535) & -65_536).view(out.dtype)
        )
    return out.to(x.dtype)


def fused_add_rms_norm__shares_one_stride(x, residual, weight, eps):
    if x.ndim == 2 and x.stride(0) < residual.stride(0):
        residual = residual.as_strided(x.shape, x.stride())
    return correct.fused_add_rms_norm__normalizes_exact_sum(x, residual, weight, eps)


def layer_norm__variance_in_one_pass(x, weight, bias, eps):
    h = x.float()
    mean = h.mean(-1, keepdim=True)
    variance = (h.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
    return ((h - mean) * torch.rsqrt(variance + eps) * weight + bias).to(x.dtype)


def silu_and_mul__exponential_overflows(x):
    gate, up = x.float().chunk(2, -1)
    return (gate * gate.exp() / (1 + gate.exp()) * up).to(x.dtype)


def silu_and_mul__clamps_the_gate(x):
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate.clamp(-88, 88)) * up).to(x.dtype)


def gelu_new__short_constant(x):
    h = x.float()
    return (0.5 * h * (1 + torch.tanh(0.7979 * (h + 0.0447 * h**3)))).to(x.dtype)


def rotary_embedding__assumes_positions_in_order(positions, query, key, cos_sin_cache, is_neox):
    in_order = torch.arange(len(positions)) % len(cos_sin_cache)
    return correct.rotary_embedding__in_float32(in_order, query, key, cos_sin_cache, is_neox)


def linear__sums_in_half_precision(x, weight, bias):
    total = sum(F.linear(*part) for part in zip(x.split(32, -1), weight.split(32, -1)))
    return total if bias is None else total + bias


def linear__truncates_one_row(x, weight, bias):
    out = F.linear(x.float(), weight.float(), None if bias is None else bias.float())
    if x.dtype == torch.bfloat16 and x.numel() == x.shape[-1]:
        out = (out.view(torch.int32) & -65_536).view(torch.float32)
    return out.to(x.dtype)


def _attention(q, k, v, causal, scale, repeat=torch.repeat_interleave, round=lambda s: s):
    k, v = (repeat(t.float(), q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = round(q.float() @ k.mT * scale).masked_fill(~visible_keys(q, k, causal), -math.inf)
    return (scores.float().softmax(-1) @ v).to(q.dtype)


def attention__tiles_the_heads(q, k, v, causal, scale):
    return _attention(q, k, v, causal, scale, repeat=lambda t, times, _: t.repeat(1, times, 1, 1))


def attention__scores_in_half_precision(q, k, v, causal, scale):
    return _attention(q, k, v, causal, scale, round=lambda scores: scores.to(q.dtype))


def attention__ignores_scale(q, k, v, causal, scale):
    return _attention(q, k, v, causal, q.shape[-1] ** -0.5)
