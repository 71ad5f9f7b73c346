"""A whole decoder block for one new token on the CPU, as a run of kernel launches.

Going through a dozen modules costs a small model as much time as reading its weights. This runs the
same kernels on the same values, so its results have the same bits, and each site counts its call.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, Parameter
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from layerops.dispatch import scope
from layerops.dispatch.entry import is_transformed, is_watched
from layerops.dispatch.sites import Site
from layerops.integrations.transformers import rotary
from layerops.integrations.transformers.block_probe import cache_name, is_wired_as_llama
from layerops.integrations.transformers.layers import eps_name

_NORMS = ("input_layernorm", "post_attention_layernorm")
_LINEARS = (
    *(f"self_attn.{x}_proj" for x in "qkvo"),
    *(f"mlp.{x}_proj" for x in ("gate", "up", "down")),
)
_OPTIONS = {"attention_mask", "position_embeddings", "position_ids", "use_cache", "cache_position"}
_thread = threading.local()


class _Step:
    """What all blocks share for one token: the rotary table, and room for their middle results."""

    def __init__(self, x: Tensor, angles: Any, sizes: tuple[int, ...]) -> None:
        self.angles, self.sizes = angles, sizes
        batch, width, heads, kv_heads, size, inner = x.shape[0], x.shape[2], *sizes
        self.shape, self.dtype = x.shape, x.dtype
        cos, sin = angles
        self.table = None
        if (
            cos.shape in ((1, 1, size), (batch, 1, size))
            and cos.dtype == x.dtype
            and rotary.halves_repeat(cos, sin)
        ):
            self.table = rotary.table(cos, sin, batch // len(cos))

        def three_ways(count: int) -> list[Tensor]:
            """As a linear layer, rotary embedding and attention see it."""
            rows = x.new_empty(batch, count * size)
            return [rows, rows.view(batch, count, size), rows.view(batch, count, 1, size)]

        self._held = [three_ways(n) for n in (heads, kv_heads, kv_heads, heads, kv_heads, heads)]
        self.value, self.key, self.query, self.mixed = (self._held[at][2] for at in (2, 4, 3, 5))
        self._held.append([x.new_empty(batch, 1, n) for n in (width, width, 2 * inner, inner)])
        self.product = self._held[-1][1]
        self.ids = [[tensor._cdata for tensor in views] for views in self._held]


class _Block:
    def __init__(self, block: Any, sites: list[Site]) -> None:
        self.block, self.sites, self.is_ready = block, sites, False
        self.attention, self.cache_name = block.self_attn, cache_name(block)
        self.options = _OPTIONS | {self.cache_name}
        parts = [block.get_submodule(name) for name in (*_NORMS, *_LINEARS)]
        self.parameters = [(part._parameters, "weight") for part in parts]
        self.parameters += [(part._parameters, "bias") for part in parts[2:]]
        self.eps = [(vars(norm), eps_name(norm)) for norm in parts[:2]]
        size = self.attention.head_dim
        self.sizes = (
            len(parts[2].weight) // size,
            len(parts[3].weight) // size,
            size,
            len(parts[6].weight),
        )
        # A hook, an adapter or a wrapper that comes later must see its calls.
        inside = [module for module in block.modules() if module is not block]
        self.state = [_global_forward_hooks, _global_forward_pre_hooks, block._modules]
        self.state += [
            d for m in inside for d in (m._modules, m._forward_hooks, m._forward_pre_hooks)
        ]
        self.attributes = [vars(module) for module in inside]
        self.as_patched = [{}, {}, dict(block._modules)] + [
            d for m in inside for d in (dict(m._modules), {}, {})
        ]
        self.forwards = [attributes.get("forward") for attributes in self.attributes]

    def _get_ready(self) -> bool:
        """Once each site has run by itself, which loads its kernel."""
        if all(site.is_plain and site.op.shortcut() for site in self.sites):
            self.launches: list[Any] = [
                site.op.tuned("numba", f"into_{site.op.spec.name}") for site in self.sites[:6]
            ]
            self.is_ready = all(self.launches)
        return self.is_ready

    def _takes(self, x: Tensor, options: dict[str, Any]) -> bool:
        return (
            x.ndim == 3
            and x.shape[1] == 1
            and x.is_cpu
            and options.get("attention_mask") is None
            and "position_embeddings" in options
            and options.keys() <= self.options
            and type(options.get(self.cache_name)).__name__ == "DynamicCache"
            and not (self.block.training or torch.is_grad_enabled() or _is_any_autocast_enabled())
            and not (is_watched([x]) or is_transformed())
            and scope.current.get() is scope.DEFAULT
            and self.state == self.as_patched
            and [attributes.get("forward") for attributes in self.attributes] == self.forwards
            and vars(self.attention.config).get("_attn_implementation_internal") == "sdpa"
            and (self.is_ready or self._get_ready())
        )

    def _step(self, x: Tensor, angles: Any) -> _Step:
        step: Any = getattr(_thread, "step", None)
        is_current = step and step.angles is angles and self.attention.layer_idx
        if not (
            is_current and (step.shape, step.dtype, step.sizes) == (x.shape, x.dtype, self.sizes)
        ):
            step = _thread.step = _Step(x, angles, self.sizes)
        return step

    def decode(self, x: Tensor, options: dict[str, Any]) -> Tensor | None:
        """None if the block must run module by module. The cache is then as it was."""
        if not self._takes(x, options):
            return None
        tensors = [parameters.get(name, False) for parameters, name in self.parameters]
        ids = [0 if t is None else t._cdata for t in tensors if t is None or type(t) is Parameter]
        step = self._step(x, options["position_embeddings"])
        if (
            len(ids) != len(tensors)
            or step.table is None
            or not tensors[0].dtype == tensors[1].dtype == x.dtype
        ):
            return None
        norm_1, norm_2, wq, wk, wv, wo, gate, up, down, bq, bk, bv, bo, b_gate, b_up, b_down = ids
        q, k, v, turned_q, turned_k, mixed, (normed, product, both, gated) = step.ids
        first_norm, second_norm, rotate, attend, activate, linear_for = self.launches
        linear, (positions, table), layer = linear_for(x.dtype), step.table, self.attention
        eps_1, eps_2 = [attributes[name] for attributes, name in self.eps]
        if not (
            first_norm(normed, 0, x._cdata, 0, norm_1, eps_1)
            and linear(0, 1, q[0], normed, wq, bq)
            and linear(0, 1, k[0], normed, wk, bk)
            and linear(0, 1, v[0], normed, wv, bv)
            and rotate(turned_q[1], turned_k[1], positions._cdata, q[1], k[1], table._cdata, True)
        ):
            return None
        # A cache may keep what it is given, so it gets copies.
        cache = options[self.cache_name]
        keys, values = cache.update(step.key.clone(), step.value.clone(), layer.layer_idx)
        if not attend(mixed[2], turned_q[2], keys._cdata, values._cdata, False, layer.scaling):
            step.mixed.copy_(self.sites[3].op.run(step.query, keys, values, False, layer.scaling))
        if linear(0, 1, product, mixed[0], wo, bo):
            hidden = x + step.product
            if (
                second_norm(normed, 0, hidden._cdata, 0, norm_2, eps_2)
                and linear(0, 2, both, normed, gate, b_gate)
                and linear(1, 2, both, normed, up, b_up)
                and activate(gated, both)
                and linear(0, 1, product, gated, down, b_down)
            ):
                for site in self.sites:
                    site.shortcuts += 1
                return hidden + step.product
        return self._finish_by_modules(x, step)

    def _finish_by_modules(self, x: Tensor, step: _Step) -> Tensor:
        for site in (self.sites[0], *self.sites[2:4], *self.sites[5:8]):
            site.shortcuts += 1
        hidden = x + self.attention.o_proj(step.mixed.view(len(x), 1, -1))
        return hidden + self.block.mlp(self.block.post_attention_layernorm(hidden))


def fused_forward(block: Module, sites: Mapping[Module, list[Site]]) -> Callable[..., Any] | None:
    """For a block like Llama's, if all of its layers are swapped for our own kernels."""
    if block._modules.keys() != {*_NORMS, "self_attn", "mlp"} or "forward" in vars(block):
        return None
    parts = dict(block.named_modules())
    names = (*_NORMS, "self_attn", "mlp", *_LINEARS)
    own = [site for name in names for site in sites.get(parts.get(name, block), ())]
    ops = [site.op.spec.name for site in own]
    if len(own) != len(names) + 1 or ops[2:4] != ["rotary_embedding", "attention"]:
        return None
    if any(site.choice is not None or site.around for site in own):
        return None
    if not (rotary.is_as_in_llama(parts["self_attn"]) and is_wired_as_llama(block)):
        return None
    fused = _Block(block, own)

    def forward(self: Any, *args: Any, **options: Any) -> Any:
        is_plain = not is_dynamo_compiling() and self is block and len(args) == 1
        if is_plain and (result := fused.decode(args[0], options)) is not None:
            return result
        return type(self).forward(self, *args, **options)

    return forward
