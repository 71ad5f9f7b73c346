"""vLLM's layers, run by our ops."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.config import get_cached_compilation_config
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers import activation, layernorm, rotary_embedding

from layerops.dispatch.registry import OPS
from layerops.dispatch.sites import Site

_log = logging.getLogger("vllm.layerops")
_logged: set[str] = set()
# One for each op, since vLLM's cache of compiled graphs holds their keys.
_SITES = {name: Site("vllm", op, None, None, _logged) for name, op in OPS.items()}


def calls() -> Counter[tuple[str, str]]:
    """What has run in this process, by (op, implementation)."""
    return Counter({(op, name): n for op, site in _SITES.items() for name, n in site.calls.items()})


def _rms_norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if layer.variance_size_override is not None or not layer.has_weight:
        return None
    if residual is None:
        return _SITES["rms_norm"].call(x, layer.weight, layer.variance_epsilon)
    if residual.dtype != x.dtype:
        return None
    return _SITES["fused_add_rms_norm"].call(x, residual, layer.weight, layer.variance_epsilon)


def _gemma_rms_norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if residual is None:
        return _SITES["gemma_rms_norm"].call(x, layer.weight, layer.variance_epsilon)
    if residual.dtype != x.dtype:
        return None
    weight = layer.weight.float() + 1
    return _SITES["fused_add_rms_norm"].call(x, residual, weight, layer.variance_epsilon)


def _gelu_and_mul(layer: Any, x: Tensor) -> Tensor:
    return _SITES["gelu_tanh_and_mul" if layer.approximate == "tanh" else "gelu_and_mul"].call(x)


def _plain(op: str) -> Callable[[Any, Tensor], Tensor]:
    return lambda layer, x: _SITES[op].call(x)


def _rotary(layer: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
    if key is None:
        return None
    positions, cache = positions.flatten(), layer._match_cos_sin_cache_dtype(query)
    heads = [x.reshape(positions.shape[0], -1, layer.head_size) for x in (query, key)]
    turned = _SITES["rotary_embedding"].call(positions, *heads, cache, layer.is_neox_style)
    return turned[0].reshape(query.shape), turned[1].reshape(key.shape)


def _subclass(original: Any, ours: Callable[..., Any]) -> type:
    """`ours` gives None for a call that the op does not express."""

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        result = ours(self, *args, **named)
        return self.forward_native(*args, **named) if result is None else result

    def enabled(cls: type) -> bool:
        """Registering renames the op after its class. Both names should switch it."""
        switches = get_cached_compilation_config().custom_ops
        names = (original.name, original.__name__, _CLASS_OF_OP.get(original.name))
        is_on, is_off = (any(f"{sign}{name}" in switches for name in names) for sign in "+-")
        if is_on and is_off:
            raise ValueError(f"custom_ops turns {original.name} both on and off")
        return is_on or (CustomOp.default_on() and not is_off)

    # `forward_oot` alone would run only on a platform that is itself a plugin.
    methods = {f"forward_{platform}": forward for platform in ("cpu", "cuda", "hip", "xpu", "oot")}
    return type(
        f"Layerops{original.__name__}", (original,), methods | {"enabled": classmethod(enabled)}
    )


_LAYERS: dict[Any, Callable[..., Any]] = {
    layernorm.RMSNorm: _rms_norm,
    layernorm.GemmaRMSNorm: _gemma_rms_norm,
    activation.SiluAndMul: _plain("silu_and_mul"),
    activation.GeluAndMul: _gelu_and_mul,
    activation.NewGELU: _plain("gelu_new"),
    activation.FastGELU: _plain("gelu_fast"),
    activation.QuickGELU: _plain("quick_gelu"),
    rotary_embedding.RotaryEmbedding: _rotary,
}
_CLASS_OF_OP = {layer.name: layer.__name__ for layer in _LAYERS}


def _differ_only_in_their_angles(base: Any) -> list[type]:
    """Llama 3's and YaRN's rotary layers, and the like. vLLM looks each up by its own name."""
    forwards = [name for name in dir(base) if name.startswith("forward")]
    return [
        found
        for child in base.__subclasses__()
        if not any(name in vars(child) for name in forwards)
        for found in (child, *_differ_only_in_their_angles(child))
    ]


def swap_in() -> None:
    rotaries = _differ_only_in_their_angles(rotary_embedding.RotaryEmbedding)
    for original, ours in (_LAYERS | dict.fromkeys(rotaries, _rotary)).items():
        if original.__name__ not in op_registry_oot:  # Ours already, or another plugin's.
            CustomOp.register_oot(_subclass(original, ours), name=original.__name__)
    _log.info("layerops runs vLLM's %s", ", ".join(_CLASS_OF_OP.values()))
