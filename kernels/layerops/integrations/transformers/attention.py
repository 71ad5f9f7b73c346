"""Takes the calls of transformers' "sdpa" attention that the op expresses, and leaves the rest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from layerops.dispatch.call_site import SITES, CallSite
from layerops.dispatch.library import without_gradients
from layerops.integrations.transformers.overrides import global_of
from layerops.integrations.transformers.probes import Match
from layerops.ops.attention.spec import visible

_SDPA = "transformers.integrations.sdpa_attention"
# These leave the result as it is. A window that hides a key comes with a mask.
_HARMLESS = {"position_ids", "cache_position", "use_cache", "sliding_window", "is_causal"}
_HARMLESS |= {"scaling", "output_hidden_states", "return_dict", "logits_to_keep"}
_MASKED = "a mask: padding, a window or a static cache"


def unsupported_reason(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> str | None:
    for name, value in options.items():
        if name not in _HARMLESS and value is not None and (isinstance(value, Tensor) or value):
            return name
    if _is_any_autocast_enabled():
        return "autocast"
    if k.shape != v.shape or q.shape[0] != k.shape[0] or not q.dtype == k.dtype == v.dtype:
        return "values, keys and queries that differ in size or dtype"
    return None


def _attend(
    site: CallSite,
    own: Any,
    layer: Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Any]:
    reason = unsupported_reason(q, k, v, options)
    if getattr(own, "__module__", None) != _SDPA:
        reason = 'attn_implementation is not "sdpa"'
    if reason is None:
        scale, causal = options.get("scaling"), options.get("is_causal")
        scale = q.shape[3] ** -0.5 if scale is None else float(scale)
        causal = getattr(layer, "is_causal", True) if causal is None else causal
        if attention_mask is None:
            if not causal or q.shape[2] == 1 or q.shape[2] == k.shape[2]:
                return site.call(q, k, v, bool(causal), scale).transpose(1, 2).contiguous(), None
            reason = "a static cache"  # Whose first call is causal from the top left.
        elif is_dynamo_compiling() and q.is_cpu and not torch.is_grad_enabled():
            return _by_mask(site.key, q, k, v, attention_mask, scale), None
    result, weights = own(layer, q, k, v, attention_mask, **options)
    return site.record_fallback(reason or _MASKED, result), weights


def _attend_by_mask(
    site: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Under torch.compile, transformers always gives a mask. Its values tell if it is plain."""
    is_bool = mask.dtype == torch.bool and mask.shape[-1] == k.shape[2]
    if is_bool and mask.all():
        result = SITES[site].call(q, k, v, False, scale)
    elif is_bool and q.shape[2] <= k.shape[2] and (mask == visible(q, k)).all():
        result = SITES[site].call(q, k, v, True, scale)
    else:
        result = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        SITES[site].record_fallback(_MASKED, result)
    return result.transpose(1, 2).contiguous()


_by_mask = without_gradients(
    "attention_by_mask",
    torch.library.infer_schema(_attend_by_mask, mutates_args=()),
    _attend_by_mask,
    lambda site, q, k, v, mask, scale: q.new_empty(q.transpose(1, 2).shape),
)


class _Interfaces:
    """Stands for ALL_ATTENTION_FUNCTIONS in one layer."""

    def __init__(self, interfaces: Any, site: CallSite) -> None:
        self._interfaces, self._site = interfaces, site

    def get_interface(self, *args: Any, **named: Any) -> Callable[..., Any]:
        return partial(_attend, self._site, self._interfaces.get_interface(*args, **named))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return partial(_attend, self._site, self._interfaces[name])


def find(module: Module) -> Match | None:
    if (interfaces := global_of(module, "ALL_ATTENTION_FUNCTIONS")) is None:
        return None
    return Match("attention", partial(_Interfaces, interfaces), "ALL_ATTENTION_FUNCTIONS")
