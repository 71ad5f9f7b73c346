"""A whole decoder block for one new token on the CPU, as a run of kernel launches.

Going through a dozen modules costs a small model as much time as reading its weights. This runs the
same kernels on the same values, so its results have the same bits, and each site counts its call.
"""

import threading
from collections.abc import Callable, Mapping
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, Parameter
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils.hooks import RemovableHandle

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

    def __init__(self, x: Tensor, angles: Any, sizes: tuple[int, int, int, int]) -> None:
        self.angles, self.kind = angles, (x.shape, x.dtype, sizes)
        (batch, _, width), (heads, kv_heads, size, inner), (cos, sin) = x.shape, sizes, angles
        fits = cos.shape in ((1, 1, size), (batch, 1, size)) and cos.dtype == x.dtype
        self.is_usable = fits and bool(rotary.halves_repeat(cos, sin))
        if not self.is_usable:
            return
        projected = x.new_empty(batch, heads + 2 * kv_heads, size)
        q, k, v = projected.split((heads, kv_heads, kv_heads), 1)
        turned_q, turned_k, mixed = (x.new_empty(each.shape) for each in (q, k, q))
        self.query, self.key, self.value, self.mixed = (
            each.unsqueeze(2) for each in (turned_q, turned_k, v, mixed)
        )
        normed, self.product, both, gated = (
            x.new_empty(batch, 1, each) for each in (width, width, 2 * inner, inner)
        )
        # Each launch takes a tensor in its own op's shape, so some memory has two views.
        self._held = (
            (normed, projected.flatten(1), q, k, turned_q, turned_k),
            rotary.table(cos, sin, batch // len(cos)),
            (self.query, self.mixed, mixed.flatten(1), self.product, both, gated),
        )
        self.ids = [[tensor._cdata for tensor in group] for group in self._held]


class _Block:
    """`sites` are those of the two norms, rotary, attention, the activation, and the linears."""

    def __init__(self, block: Any, sites: list[Site]) -> None:
        self.block, self.sites, self.layer = block, sites, block.self_attn
        self.launches: list[Any] = []
        self.cache_name = cache_name(block)
        self.options = _OPTIONS | {self.cache_name}
        norms, linears = ([*map(block.get_submodule, names)] for names in (_NORMS, _LINEARS))
        self.parameters = [(norm._parameters, "weight") for norm in norms]
        self.parameters += [(each._parameters, n) for each in linears for n in ("weight", "bias")]
        self.eps = [(vars(norm), eps_name(norm)) for norm in norms]
        size, (q, k, *_, up, _) = self.layer.head_dim, (len(each.weight) for each in linears)
        self.sizes = (q // size, k // size, size, up)
        # A hook, an adapter or a wrapper that comes later must see its calls.
        inside = [module for module in block.modules() if module is not block]
        self.hooks = [_global_forward_hooks, _global_forward_pre_hooks]
        self.hooks += [hooks for m in inside for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self.hookless_at = -1
        self.children = [module._modules for module in (block, block.self_attn, block.mlp)]
        self.attributes = [vars(module) for module in inside]
        self.as_patched = [*map(dict, self.children)], self._forwards()

    def _has_no_hooks(self) -> bool:
        """Each new hook takes the next id, so they need looking for only after that has changed."""
        if not any(self.hooks):
            self.hookless_at = RemovableHandle.next_id
        return not any(self.hooks)

    def _forwards(self) -> list[Any]:
        return [*map(dict.get, self.attributes, repeat("forward"))]

    def _get_ready(self) -> bool:
        """Once each site has run by itself, which loads its kernel."""
        if all(site.is_plain and site.op.shortcut() for site in self.sites):
            ops = (site.op for site in self.sites[:6])
            self.launches = [op.tuned("numba", f"into_{op.spec.name}") for op in ops]
        return bool(self.launches)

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
            and (self.hookless_at == RemovableHandle.next_id or self._has_no_hooks())
            and scope.current.get() is scope.DEFAULT
            and (self.children, self._forwards()) == self.as_patched
            and vars(self.layer.config).get("_attn_implementation_internal") == "sdpa"
            and (bool(self.launches) or self._get_ready())
        )

    def _step(self, x: Tensor, angles: Any) -> _Step:
        step: Any = getattr(_thread, "step", None)
        is_current = step and step.angles is angles and self.layer.layer_idx
        if not (is_current and step.kind == (x.shape, x.dtype, self.sizes)):
            step = _thread.step = _Step(x, angles, self.sizes)
        return step

    def decode(self, x: Tensor, options: dict[str, Any]) -> Tensor | None:
        """None if the block must run module by module. The cache is then as it was."""
        if not self._takes(x, options):
            return None
        tensors = [parameters.get(name, False) for parameters, name in self.parameters]
        ids = [0 if t is None else t._cdata for t in tensors if t is None or type(t) is Parameter]
        step, layer = self._step(x, options["position_embeddings"]), self.layer
        if len(ids) != len(tensors) or not (step.is_usable and ids[0] and ids[1]):
            return None
        if not tensors[0].dtype == tensors[1].dtype == x.dtype:
            return None
        qkv, o, gate_and_up, down = ids[2:8], ids[8:10], ids[10:14], ids[14:]
        (normed, projected, q, k, turned_q, turned_k), (positions, table), later = step.ids
        query, mixed, mixed_rows, product, both, gated = later
        first_norm, second_norm, rotate, attend, activate, linear_for = self.launches
        linear, (eps_1, eps_2) = linear_for(x.dtype), [own[name] for own, name in self.eps]
        if not (
            first_norm(normed, 0, x._cdata, 0, ids[0], eps_1)
            and linear(projected, normed, *qkv)
            and rotate(turned_q, turned_k, positions, q, k, table, True)
        ):
            return None
        # A cache may keep what it is given, so it gets copies.
        cache = options[self.cache_name]
        keys, values = cache.update(step.key.clone(), step.value.clone(), layer.layer_idx)
        if not attend(mixed, query, keys._cdata, values._cdata, False, layer.scaling):
            step.mixed.copy_(self.sites[3].op.run(step.query, keys, values, False, layer.scaling))
        if linear(product, mixed_rows, *o, 0, 0, 0, 0):
            hidden = x + step.product
            if (
                second_norm(normed, 0, hidden._cdata, 0, ids[1], eps_2)
                and linear(both, normed, *gate_and_up, 0, 0)
                and activate(gated, both)
                and linear(product, gated, *down, 0, 0, 0, 0)
            ):
                for site in self.sites:
                    site.shortcuts += 1
                return hidden + step.product
        return self._finish_by_modules(x, step)

    def _finish_by_modules(self, x: Tensor, step: _Step) -> Tensor:
        for site in (self.sites[0], *self.sites[2:4], *self.sites[5:8]):
            site.shortcuts += 1
        hidden = x + self.layer.o_proj(step.mixed.view(len(x), 1, -1))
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
