"""Norms, activations, gated MLPs and linear layers: those whose whole forward is replaced."""

import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from layerops.dispatch import scope
from layerops.dispatch.call_site import CallSite
from layerops.dispatch.entry import is_transformed, needs_dispatcher
from layerops.dispatch.registry import OPS
from layerops.integrations.transformers.probes import (
    Match,
    NotPatchable,
    inputs,
    mocked_forward,
    outputs_match,
    randn,
    takes_one_tensor,
)

_ACTIVATION = re.compile("gelu|silu|swish|relu|activation", re.IGNORECASE)
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_PROBE_WIDTH = 64


def _match(op: str, swapped: Callable[..., Tensor | str]) -> Match:
    """`swapped(site, layer, x)` gives the result, or the reason to run the layer's own code."""

    def build(site: CallSite) -> Callable[..., Tensor]:
        def forward(self: Any, *args: Any, **named: Any) -> Tensor:
            if _is_any_autocast_enabled():
                result: Tensor | str = "autocast"
            else:
                result = swapped(site, self, *args, *named.values())
            if isinstance(result, str):
                return site.record_fallback(result, type(self).forward(self, *args, **named))
            return result

        forward.site = site  # type: ignore[attr-defined]
        return forward

    return Match(op, build)


def linear(module: Module) -> Match | None:
    if type(module).forward is nn.Linear.forward:
        return _match("linear", lambda site, layer, x: site.call(x, layer.weight, layer.bias))
    if type(module).__name__ == "Conv1D":
        raise NotPatchable("its weight is stored transposed")
    if isinstance(module, nn.Linear):
        raise NotPatchable("it is a linear layer with a forward of its own")
    return None


def eps_name(norm: Module) -> str:
    names = ("variance_epsilon", "eps", "epsilon")
    return next(
        (name for name in names if isinstance(vars(norm).get(name), float | np.floating)), ""
    )


def norm(module: Module) -> Match | None:
    if "norm" not in type(module).__name__.lower() or module._modules:
        return None
    weight, bias = (getattr(module, name, None) for name in ("weight", "bias"))
    eps_at = eps_name(module)
    if not (isinstance(weight, Tensor) and weight.ndim == 1 and eps_at):
        raise NotPatchable("it lacks a weight for each column, or an eps")
    if module._buffers or not takes_one_tensor(module):
        raise NotPatchable("it takes more than an input and its weights")
    parts = ("weight", "bias") if isinstance(bias, Tensor) else ("weight",)
    made = {name: randn(len(weight), seed=seed + 1) for seed, name in enumerate(parts)}
    theirs, eps = mocked_forward(module, **made), getattr(module, eps_at)

    def swapped(site: CallSite, layer: Any, x: Tensor) -> Tensor | str:
        weight, eps = layer.weight, getattr(layer, eps_at)
        if weight.dtype != x.dtype:  # Models differ in the dtype that they then give.
            return "mixed dtypes"
        return (
            site.call(x, weight, layer.bias, eps) if len(parts) == 2 else site.call(x, weight, eps)
        )

    ops = ("layer_norm",) if len(parts) == 2 else ("rms_norm", "gemma_rms_norm")
    if op := _computed(theirs, ops, len(weight), *made.values(), eps):
        return _match(op, swapped)
    raise NotPatchable("it computes none of our norms")


def _computed(theirs: Any, ops: Iterable[str], width: int = _PROBE_WIDTH, *rest: Any) -> str | None:
    """The first of these ops that gives what the layer does."""
    for op in ops:
        ours = OPS[op].spec.reference
        if all(outputs_match(partial(theirs, x), partial(ours, x, *rest)) for x in inputs(width)):
            return op
    return None


def _is_activation(module: Module) -> bool:
    is_bare = not (module._modules or module._parameters or module._buffers)
    return is_bare and bool(_ACTIVATION.search(type(module).__name__)) and takes_one_tensor(module)


def activation(module: Module) -> Match | None:
    if not _is_activation(module):
        return None
    if getattr(module, "inplace", False):
        raise NotPatchable("it works in place")
    tanh_form = "gelu_fast" if "Fast" in type(module).__name__ else "gelu_new"  # One function.
    if op := _computed(mocked_forward(module), (tanh_form, "quick_gelu")):
        return _match(op, lambda site, layer, x: site.call(x))
    raise NotPatchable("it computes none of our activations")


def activation_name(mlp: Module) -> str:
    return next(name for name in mlp._modules if name not in _PROJECTIONS)


def _has_hooks(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@cache
def _pair_kernel() -> Callable[..., Tensor | None] | None:
    op = OPS["linear"]
    return op.fast_path("cpu") and op.kernels["numba"].export("try_linear_pair")


def _in_one_output(gate: Any, up: Any, x: Tensor) -> Tensor | None:
    """Both projections by the CPU kernel, if calling each layer would come to just that."""
    first, second = (getattr(layer.forward, "site", None) for layer in (gate, up))
    if not (first and second and first.has_fast_path and second.has_fast_path and x.is_cpu):
        return None
    if first.hook or _has_hooks(gate) or _has_hooks(up) or scope.current.get() is not scope.DEFAULT:
        return None
    tensors = [x, gate.weight, up.weight]
    has_bias = gate.bias is not None or up.bias is not None
    if has_bias or needs_dispatcher(tensors) or is_transformed():
        return None
    if (kernel := _pair_kernel()) is None or (both := kernel(*tensors)) is None:
        return None
    first.cpu_calls += 1
    second.cpu_calls += 1
    return both


def gated_mlp(module: Module) -> Match | None:
    if not all(name in module._modules for name in _PROJECTIONS):
        return None
    if len(module._modules) != 4 or not takes_one_tensor(module):
        raise NotPatchable("it has more parts than a gated MLP")
    name = activation_name(module)
    if not _is_activation(inner := module.get_submodule(name)):
        raise NotPatchable("its activation is none of ours")
    half = _PROBE_WIDTH // 2
    parts = {"gate_proj": lambda x: x[..., :half].clone(), "up_proj": lambda x: x[..., half:]}
    theirs = mocked_forward(module, **parts, down_proj=torch.neg, **{name: mocked_forward(inner)})

    def swapped(site: CallSite, layer: Any, x: Tensor) -> Tensor | str:
        if _has_hooks(getattr(layer, name)):
            return "a hook on its activation"
        gate, up = layer.gate_proj, layer.up_proj
        if is_dynamo_compiling() or (both := _in_one_output(gate, up, x)) is None:
            both = torch.cat((gate(x), up(x)), -1)
        return layer.down_proj(site.call(both))

    if op := _computed(lambda x: -theirs(x), ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")):
        return _match(op, swapped)
    raise NotPatchable("it computes none of our gated activations")
