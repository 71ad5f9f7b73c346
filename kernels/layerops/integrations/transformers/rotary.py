"""The three ways in which models call rotary embedding, each turned into a call of the op."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from layerops.dispatch.call_site import CallSite
from layerops.dispatch.registry import OPS
from layerops.integrations.transformers.overrides import global_of
from layerops.integrations.transformers.probes import Match, NotPatchable, outputs_match, randn

Function = Callable[..., Any]
_NAMES = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_vision", "apply_multimodal_rotary_pos_emb")
_NOT_NEOX = "this model's rotary angles are not NeoX's; patch it with -rotary_embedding"


def table(cos: Tensor, sin: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Positions and a cache, from cos and sin [..., width] in which each half repeats the other."""
    width = cos.shape[-1]
    cache = torch.cat((cos, sin), -1).view(-1, 2 * width).narrow(1, width // 2, width)
    positions = torch.arange(cache.shape[0], device=cos.device)
    return positions if batch == 1 else positions.repeat(batch), cache


def _by_batch(op: Function, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """As in Llama: q[B, H, S, D], and cos[B or 1, S, D]."""
    batch, _, length, _ = q.shape
    positions, cache = table(cos, sin, batch // cos.shape[0])
    if length == 1:  # When decoding, each view costs as much as the kernel.
        q, k = op(positions, q.squeeze(2), k.squeeze(2), cache, True)
        return q.unsqueeze(2), k.unsqueeze(2)
    rotated = op(positions, *(x.transpose(1, 2).flatten(0, 1) for x in (q, k)), cache, True)
    return tuple(x.unflatten(0, (batch, length)).transpose(1, 2) for x in rotated)


def _by_token(op: Function, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """As in Qwen's vision towers: q[S, H, D], and cos[S, D] in any dtype."""
    positions, cache = table(cos, sin, 1)
    return op(positions, q, k, cache, True)


def _interleaved(op: Function, x: Tensor, sin: Tensor, cos: Tensor) -> Any:
    """As in GPT-J: one x[B, S, H, D] at a time, and cos[B or 1, S, D / 2]."""
    cache, heads = torch.cat((cos, sin), -1).flatten(0, 1), x.flatten(0, 1)
    positions = torch.arange(len(cache), device=x.device).repeat(x.shape[0] // cos.shape[0])
    return op(positions, heads, heads[:, :1], cache, False)[0].view(x.shape)


def _twice(half: Tensor) -> Tensor:
    return torch.cat((half, half), -1)


def _probes() -> dict[Function, tuple[Tensor, ...]]:
    q, k, angles = randn(2, 6, 5, 8), randn(2, 3, 5, 8, seed=1), randn(2, 5, 4, seed=2)
    cos, sin = angles.cos(), angles.sin()
    tokens = (x[0].transpose(0, 1) for x in (q, k))
    return {
        _by_batch: (q, k, _twice(cos), _twice(sin)),
        _by_token: (*tokens, _twice(cos[0]).double(), _twice(sin[0]).double()),
        _interleaved: (q.transpose(1, 2), sin, cos),
    }


def _fits(form: Function, args: tuple[Any, ...]) -> bool:
    """Whether a call has the form that was confirmed, with angles for each of its tokens."""
    if len(args) != (3 if form is _interleaved else 4):
        return False
    x, angles = args[0].shape, args[-1].shape
    if form is _by_token:
        return len(x) == 3 and angles == (x[0], x[2])
    if len(x) != 4 or args[0].dtype != args[-1].dtype:
        return False
    rest = (x[2], x[3]) if form is _by_batch else (x[1], x[3] // 2)
    return angles[1:] == rest and (angles[0] == 1 or angles[0] == x[0])


def halves_repeat(cos: Tensor, sin: Tensor) -> Tensor:
    return torch.eq(*torch.stack((cos, sin)).chunk(2, -1)).all()


def _replacement(form: Function, own: Function, site: CallSite) -> Function:
    # The function cannot show how the model lays out its angles. The first call does, if it has a
    # position other than zero; a model that starts with one token is asked again later.
    repeats: bool | None = True if form is _interleaved else None

    def apply_rotary(*args: Any, **named: Any) -> Any:
        nonlocal repeats
        fits = not named and _fits(form, args)
        if fits and repeats is None:
            if is_dynamo_compiling():
                torch._assert_async(halves_repeat(*args[2:]), _NOT_NEOX)
            elif type(sin := args[3]) is Tensor and not sin.is_meta and sin.any():
                repeats = bool(halves_repeat(*args[2:]))
        if fits and repeats is not False:
            return form(site.call, *args)
        result = own(*args, **named)
        if isinstance(result, Tensor):
            return site.record_fallback("another layout", result)
        return site.record_fallback("another layout", result[0]), *result[1:]

    return apply_rotary


def _form_of(own: Function) -> Function | None:
    reference = OPS["rotary_embedding"].spec.reference
    for form, args in _probes().items():
        if outputs_match(partial(own, *args), partial(form, reference, *args)):
            return form
    return None


def is_as_in_llama(module: Module) -> bool:
    return _form_of(global_of(module, _NAMES[0])) is _by_batch


def find(module: Module) -> Match | None:
    for name in _NAMES:
        if own := global_of(module, name):
            if form := _form_of(own):
                return Match("rotary_embedding", partial(_replacement, form, own), name)
            raise NotPatchable("its rotary embedding is not one that the op computes")
    return None
