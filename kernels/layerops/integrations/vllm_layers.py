"""vLLM's layers, run by our ops. A layer that we do not run is as it is in stock vLLM."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from vllm import ir
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers import activation, layernorm, rotary_embedding

from layerops.dispatch.call_site import CallSite
from layerops.dispatch.op import Op
from layerops.dispatch.registry import OPS
from layerops.integrations.vllm_config import NAME, fusions, why_off

_log = logging.getLogger("vllm.layerops")


class _LoggedSite(CallSite):
    """It says that it runs once it has run, so no cache or fusion can make the log untrue."""

    def __init__(self, op: Op) -> None:
        super().__init__("vllm", op, None, _LoggedSite._run_first, set())

    def _run_first(self: CallSite, *args: Any) -> Any:
        result = self.run(*args)
        self.call = self.run
        _log.info("layerops runs %s, first as %s", self.op.name, ", ".join(self.calls))
        return result

    def in_graph(self, *args: Any) -> Any:
        return self._traceable(self.key, *args)

    def __call__(self, *args: Any) -> Any:
        # vLLM reloads a graph only if it can reread all that was traced, and `run` has no file.
        return self.in_graph(*args) if is_dynamo_compiling() else self.call(*args)


# One for each op, since vLLM's cache of compiled graphs holds their keys.
_SITES = {name: _LoggedSite(op) for name, op in OPS.items()}


def calls() -> Counter[tuple[str, str]]:
    """What has run in this process, by (op, implementation)."""
    return Counter({(op, name): n for op, site in _SITES.items() for name, n in site.calls.items()})


def _rms_norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    """It need not work in place: vLLM's callers give up `x` and `residual`, and read neither."""
    if layer.variance_size_override is not None or not layer.has_weight:
        return None
    if residual is None:
        return _SITES["rms_norm"](x, layer.weight, layer.variance_epsilon)
    if residual.dtype != x.dtype:
        return None
    return _SITES["fused_add_rms_norm"](x, residual, layer.weight, layer.variance_epsilon)


def _gemma_rms_norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if residual is None:
        return _SITES["gemma_rms_norm"](x, layer.weight, layer.variance_epsilon)
    if residual.dtype != x.dtype:
        return None
    weight = layer.weight.float() + 1
    return _SITES["fused_add_rms_norm"](x, residual, weight, layer.variance_epsilon)


def _gelu_and_mul(layer: Any, x: Tensor) -> Tensor:
    return _SITES["gelu_tanh_and_mul" if layer.approximate == "tanh" else "gelu_and_mul"](x)


def _plain(op: str) -> Callable[[Any, Tensor], Tensor]:
    return lambda layer, x: _SITES[op](x)


def _rotary(layer: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
    """In place, as vLLM's is: DeepSeek's indexer drops the result if the layer is `enabled`."""
    if key is not None and key.dtype != query.dtype:
        return None
    positions, cache = positions.flatten(), layer._match_cos_sin_cache_dtype(query)
    given = (query,) if key is None else (query, key)
    heads = [x.reshape(positions.shape[0], -1, layer.head_size) for x in given]
    if key is None:  # The op needs one.
        heads.append(heads[0][:, :1])
    rotated = _SITES["rotary_embedding"](positions, *heads, cache, layer.is_neox_style)
    for x, result in zip(given, rotated):
        x.copy_(result.reshape(x.shape))
    return query, key


# vLLM's fusion passes see a norm as an op of its IR, and give what is left to a provider. These
# must have the signatures of those ops.


def _takes_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: Any = None
) -> bool:
    return variance_size is None and weight is not None and weight.dtype == x.dtype


def _takes_fused_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: Any = None
) -> bool:
    return x_residual.dtype == x.dtype and _takes_norm(x, weight, epsilon, variance_size)


@ir.ops.rms_norm.register_impl(NAME, supports_args=_takes_norm)
def _lowered_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return _SITES["rms_norm"].in_graph(x, weight, epsilon)


@ir.ops.fused_add_rms_norm.register_impl(NAME, supports_args=_takes_fused_norm)
def _lowered_fused_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _SITES["fused_add_rms_norm"].in_graph(x, x_residual, weight, epsilon)


def _provide_norms() -> None:
    for op in (ir.ops.rms_norm, ir.ops.fused_add_rms_norm):
        if NAME not in (priority := op.get_priority() or ["native"]):
            op.set_default([NAME, *priority])


@cache
def _log_fallback(layer: str, reason: str) -> None:
    _log.info("layerops leaves %s to vLLM: %s", layer, reason)


def _subclass(original: Any, ours: Callable[..., Any]) -> Any:
    """`ours` gives None for a call that the op does not express."""
    op, title = original.name, original.__name__
    names = (op, _CLASS_OF_OP[op], title)

    def is_ours() -> bool:
        config = get_current_vllm_config()
        return not (why_off(config, names) or fusions(config, op))

    class Layer(original):
        @classmethod
        def enabled(cls) -> bool:
            return is_ours() or super().enabled()

        def dispatch_forward(self, compile_native: bool) -> Callable[..., Any]:
            config, stock = get_current_vllm_config(), super().dispatch_forward(compile_native)
            # Or vLLM warns that these entries of `custom_ops` have no effect.
            compilation = config.compilation_config
            known = compilation.enabled_custom_ops if is_ours() else compilation.disabled_custom_ops
            known.update({NAME, *names} - {op})
            if reason := why_off(config, names):
                _log_fallback(title, reason)
            elif not (passes := " and ".join(fusions(config, op))):
                self._forward_stock = stock
                return self.forward_layerops
            elif original is layernorm.RMSNorm:
                _provide_norms()
                _log_fallback(title, f"only the calls that {passes} can fuse")
            else:
                _log_fallback(title, f"{passes} would not fuse ours; see pass_config")
            return stock

        def forward_layerops(self, *args: Any, **named: Any) -> Any:
            result = ours(self, *args, **named)
            return self._forward_stock(*args, **named) if result is None else result

    Layer.__name__ = Layer.__qualname__ = f"Layerops{title}"
    return Layer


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


def _differ_only_in_their_angles(base: Any) -> list[Any]:
    """Llama 3's and YaRN's rotary layers, and the like. vLLM looks each up by its own name."""
    forwards = [name for name in dir(base) if name.startswith("forward")]
    return [
        found
        for child in base.__subclasses__()
        if not any(name in vars(child) for name in forwards)
        for found in (child, *_differ_only_in_their_angles(child))
    ]


@cache
def swap_in() -> None:
    rotaries = _differ_only_in_their_angles(rotary_embedding.RotaryEmbedding)
    for original, ours in (_LAYERS | dict.fromkeys(rotaries, _rotary)).items():
        if original.__name__ in op_registry_oot:
            _log_fallback(original.__name__, "another plugin has replaced it")
        else:
            layer = CustomOp.register_oot(_subclass(original, ours), name=original.__name__)
            layer.name = original.name  # Registering renames it, and vLLM's switch would miss it.
