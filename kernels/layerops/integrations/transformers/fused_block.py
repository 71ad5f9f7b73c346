"""A whole decoder block for one new token on the CPU, as a run of kernel launches.

Going through a dozen modules costs a small model as much time as reading its weights. This runs the
same kernels on the same values, so its results have the same bits, and each site counts its call.
"""

import inspect
import threading
from collections.abc import Callable, Mapping
from functools import partial
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, Parameter
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from layerops.dispatch import scope
from layerops.dispatch.call_site import CallSite
from layerops.dispatch.entry import is_transformed, needs_dispatcher
from layerops.integrations.transformers import rotary
from layerops.integrations.transformers.attention import unsupported_reason
from layerops.integrations.transformers.layers import eps_name
from layerops.integrations.transformers.overrides import with_globals
from layerops.integrations.transformers.probes import mocked_forward, outputs_match, randn

_NORMS = ("input_layernorm", "post_attention_layernorm")
_LINEARS = (
    *(f"self_attn.{x}_proj" for x in "qkvo"),
    *(f"mlp.{x}_proj" for x in ("gate", "up", "down")),
)
_OPTIONS = {"attention_mask", "position_embeddings", "position_ids", "use_cache", "cache_position"}
_HEADS = 2  # In the probe.
_thread = threading.local()


class _Workspace:
    """What the blocks share for a token: the rotary table, and room for intermediate results."""

    def __init__(self, x: Tensor, angles: Any, sizes: tuple[int, int, int, int]) -> None:
        self.angles, self.kind = angles, (x.shape, x.dtype, sizes)
        (batch, _, width), (heads, kv_heads, size, inner), (cos, sin) = x.shape, sizes, angles
        fits = cos.shape in ((1, 1, size), (batch, 1, size)) and cos.dtype == x.dtype
        self.is_usable = fits and bool(rotary.halves_repeat(cos, sin))
        if not self.is_usable:
            return
        projected = x.new_empty(batch, heads + 2 * kv_heads, size)
        q, k, v = projected.split((heads, kv_heads, kv_heads), 1)
        rotated_q, rotated_k, mixed = (x.new_empty(each.shape) for each in (q, k, q))
        self.query, self.key, self.value, self.mixed = (
            each.unsqueeze(2) for each in (rotated_q, rotated_k, v, mixed)
        )
        normed, self.product, both, gated = (
            x.new_empty(batch, 1, each) for each in (width, width, 2 * inner, inner)
        )
        # Each launch takes a tensor in its own op's shape, so some memory has two views.
        self._held = (
            (normed, projected.flatten(1), q, k, rotated_q, rotated_k),
            rotary.table(cos, sin, batch // len(cos)),
            (self.query, self.mixed, mixed.flatten(1), self.product, both, gated),
        )
        self.ids = [[tensor._cdata for tensor in group] for group in self._held]


class _Block:
    """`sites` are those of the two norms, rotary, attention, the activation, and the linears."""

    def __init__(self, block: Any, sites: list[CallSite]) -> None:
        self.block, self.sites, self.layer = block, sites, block.self_attn
        self.launches: list[Any] = []
        self.cache_name = _cache_name(block)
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
        self.children = [module._modules for module in (block, block.self_attn, block.mlp)]
        self.attributes = [vars(module) for module in inside]
        self.as_patched = [*map(dict, self.children)], self._forwards()

    def _forwards(self) -> list[Any]:
        return [*map(dict.get, self.attributes, repeat("forward"))]

    def _load_launches(self) -> bool:
        """Once each site has run by itself, which loads its kernel."""
        if all(site.has_fast_path and site.op.fast_path("cpu") for site in self.sites):
            ops = (site.op for site in self.sites[:6])
            self.launches = [op.kernels["numba"].export(f"into_{op.name}") for op in ops]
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
            and not (needs_dispatcher([x]) or is_transformed())
            and not any(self.hooks)
            and scope.current.get() is scope.DEFAULT
            and (self.children, self._forwards()) == self.as_patched
            and vars(self.layer.config).get("_attn_implementation_internal") == "sdpa"
            and (bool(self.launches) or self._load_launches())
        )

    def _workspace(self, x: Tensor, angles: Any) -> _Workspace:
        space: Any = getattr(_thread, "space", None)
        is_current = space and space.angles is angles and self.layer.layer_idx
        if not (is_current and space.kind == (x.shape, x.dtype, self.sizes)):
            space = _thread.space = _Workspace(x, angles, self.sizes)
        return space

    def decode(self, x: Tensor, options: dict[str, Any]) -> Tensor | None:
        """None if the block must run module by module. The cache is then as it was."""
        if not self._takes(x, options):
            return None
        tensors = [parameters.get(name, False) for parameters, name in self.parameters]
        ids = [0 if t is None else t._cdata for t in tensors if t is None or type(t) is Parameter]
        space, layer = self._workspace(x, options["position_embeddings"]), self.layer
        if len(ids) != len(tensors) or not (space.is_usable and ids[0] and ids[1]):
            return None
        if not tensors[0].dtype == tensors[1].dtype == x.dtype:
            return None
        qkv, o, gate_and_up, down = ids[2:8], ids[8:10], ids[10:14], ids[14:]
        (normed, projected, q, k, rotated_q, rotated_k), (positions, table), later = space.ids
        query, mixed, mixed_rows, product, both, gated = later
        first_norm, second_norm, rotate, attend, activate, linear_for = self.launches
        linear, (eps_1, eps_2) = linear_for(x.dtype), [own[name] for own, name in self.eps]
        if not (
            first_norm(normed, 0, x._cdata, 0, ids[0], eps_1)
            and linear(projected, normed, *qkv)
            and rotate(rotated_q, rotated_k, positions, q, k, table, True)
        ):
            return None
        # A cache may keep what it is given, so it gets copies.
        cache = options[self.cache_name]
        keys, values = cache.update(space.key.clone(), space.value.clone(), layer.layer_idx)
        if not attend(mixed, query, keys._cdata, values._cdata, False, layer.scaling):
            space.mixed.copy_(self.sites[3].op.run(space.query, keys, values, False, layer.scaling))
        if linear(product, mixed_rows, *o, 0, 0, 0, 0):
            hidden = x + space.product
            if (
                second_norm(normed, 0, hidden._cdata, 0, ids[1], eps_2)
                and linear(both, normed, *gate_and_up, 0, 0)
                and activate(gated, both)
                and linear(product, gated, *down, 0, 0, 0, 0)
            ):
                for site in self.sites:
                    site.cpu_calls += 1
                return hidden + space.product
        return self._finish_by_modules(x, space)

    def _finish_by_modules(self, x: Tensor, space: _Workspace) -> Tensor:
        for site in (self.sites[0], *self.sites[2:4], *self.sites[5:8]):
            site.cpu_calls += 1
        hidden = x + self.layer.o_proj(space.mixed.view(len(x), 1, -1))
        return hidden + self.block.mlp(self.block.post_attention_layernorm(hidden))


def _part(seed: int, x: Tensor) -> Tensor:
    """Unlike any other part, and not linear, so that a missing or an extra step shows."""
    return x.roll(seed, -1) * (1 + 0.1 * seed) + (x * seed).sin()


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return q * cos + sin, k * sin + cos


def _mix(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return (q * scale + 2 * k + 3 * v).transpose(1, 2)


def _is_wired_as_llama(block: Any) -> bool:
    """It runs the block's own code on mock parts."""
    layer = block.self_attn
    size, scale, index = (
        getattr(layer, name, None) for name in ("head_dim", "scaling", "layer_idx")
    )
    if not (isinstance(size, int) and isinstance(scale, float) and isinstance(index, int)):
        return False
    first, second, mlp, q_proj, k_proj, v_proj, o_proj = (partial(_part, n) for n in range(1, 8))

    def update(k: Tensor, v: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return k + (layer_idx - index + 1), v - 1

    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> Any:
        if mask is not None or unsupported_reason(q, k, v, options):
            raise NotImplementedError
        return _mix(q, k, v, options["scaling"]), None

    interfaces = SimpleNamespace(get_interface=lambda *_: attend)
    names = {"apply_rotary_pos_emb": _rotate, "ALL_ATTENTION_FUNCTIONS": interfaces}
    projections = {"q_proj": q_proj, "k_proj": k_proj, "v_proj": v_proj, "o_proj": o_proj}
    self_attn = mocked_forward(layer, with_globals(type(layer).forward, names), **projections)
    theirs = mocked_forward(
        block, self_attn=self_attn, mlp=mlp, input_layernorm=first, post_attention_layernorm=second
    )
    x = randn(3, 1, _HEADS * size) * torch.tensor([1e-2, 1, 1e5])[:, None, None]
    angles = randn(size, seed=1), randn(size, seed=2)

    def ours() -> Tensor:
        q, k, v = (each(first(x)).view(-1, _HEADS, 1, size) for each in (q_proj, k_proj, v_proj))
        q, k = _rotate(q, k, *angles)
        hidden = x + o_proj(_mix(q, *update(k, v, index), scale).reshape(x.shape))
        return hidden + mlp(second(hidden))

    options = {_cache_name(block): SimpleNamespace(update=update), "position_embeddings": angles}
    return outputs_match(partial(theirs, x, attention_mask=None, **options), ours)


def _cache_name(block: Any) -> str:
    """transformers has renamed this argument."""
    parameters = inspect.signature(type(block).forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def fused_forward(
    block: Module, sites: Mapping[Module, list[CallSite]]
) -> Callable[..., Any] | None:
    """For a block like Llama's, if all of its layers are swapped for our own kernels."""
    if block._modules.keys() != {*_NORMS, "self_attn", "mlp"} or "forward" in vars(block):
        return None
    parts = dict(block.named_modules())
    names = (*_NORMS, "self_attn", "mlp", *_LINEARS)
    own = [site for name in names for site in sites.get(parts.get(name, block), ())]
    ops = [site.op.name for site in own]
    if len(own) != len(names) + 1 or ops[2:4] != ["rotary_embedding", "attention"]:
        return None
    if any(site.choice is not None or site.hook for site in own):
        return None
    if not (rotary.is_as_in_llama(parts["self_attn"]) and _is_wired_as_llama(block)):
        return None
    fused = _Block(block, own)

    def forward(self: Any, *args: Any, **options: Any) -> Any:
        is_plain = not is_dynamo_compiling() and self is block and len(args) == 1
        if is_plain and (result := fused.decode(args[0], options)) is not None:
            return result
        return type(self).forward(self, *args, **options)

    return forward
