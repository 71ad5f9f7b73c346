"""Runs a reference in other arithmetic, without editing it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
_SUMS = (aten.sum.dim_IntList, aten.mean.dim)
_SOFTMAX = (aten._softmax.default, aten.logsumexp.default)
_EXACT = ("clone", "where", "masked_fill", "neg", "abs", "clamp", "maximum", "minimum", "relu")


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it imports it, which takes a second.


def in_float64(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [in_float64(item) for item in value]
    kind = value.dtype if isinstance(value, Tensor) else value
    if not (isinstance(kind, torch.dtype) and (kind.is_floating_point or kind.is_complex)):
        return value
    wide = torch.complex128 if kind.is_complex else torch.float64
    return value.to(wide) if isinstance(value, Tensor) else wide


class Float64(Mode):
    """Every float is a float64, whatever the code casts it to."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.view.dtype and args[0].dtype != args[1]:
            raise NotImplementedError("it reads the bits of a float")
        # A view of a copy, or a write to one, would not reach the original.
        kept = int(func.is_view or func._schema.is_mutable)
        kwargs = {k: v if k == "out" else in_float64(v) for k, v in (kwargs or {}).items()}
        result = func(*args[:kept], *in_float64(args[kept:]), **kwargs)
        return in_float64(result) if isinstance(result, Tensor) and not kept else result


def jittered(tensor: Tensor, size: float, random: torch.Generator) -> Tensor:
    """Off by up to `size` of itself."""
    noise = torch.rand(tensor.shape, generator=random, dtype=torch.float64, device="cpu")
    return tensor * (1 + size * (2 * noise.to(tensor.device) - 1))


class Jitter(Float64):
    """Each step of arithmetic rounds at random, so that no rounding error is zero by luck."""

    def __init__(self, size: float, random: torch.Generator) -> None:
        super().__init__()
        self.size, self.random = size, random

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        rounds = torch.Tag.pointwise in func.tags or func in (*_SUMS, *_PRODUCTS, *_SOFTMAX)
        if (
            rounds
            and getattr(result, "dtype", None) == torch.float64
            and func.__name__.partition(".")[0] not in _EXACT
        ):
            is_count = (result == result.round()) & (func not in (*_SUMS, *_SOFTMAX))  # An index?
            result.copy_(result.where(is_count, jittered(result, self.size, self.random)))
        return result


class SequentialSums(Mode):
    """Sums add one term after another in float32, as the plainest correct loop does."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (*_SUMS, *_PRODUCTS) or kwargs or not result.is_floating_point():
            return result
        if func in _PRODUCTS:
            left, right = args[-2].float(), args[-1].float()
            total = torch.zeros_like(result, dtype=torch.float32)
            for column, row in zip(left.unbind(-1), right.unbind(-2)):
                total.addcmul_(column[..., None], row[..., None, :])
            return (total + args[0] if len(args) == 3 else total).to(result.dtype)
        if not (args[1] and args[0].numel() and args[0].ndim):
            return result
        last = list(range(-len(args[1]), 0))
        terms = args[0].detach().float().movedim(args[1], last).reshape(result.numel(), -1)
        total = torch.from_numpy(np.cumsum(terms.cpu().numpy(), 1)[:, -1].copy())
        total = total / terms.shape[1] if func is aten.mean.dim else total
        return total.view(result.shape).to(result)


class Tf32Products(Mode):
    """Float32 matrix products keep ten bits of each factor's mantissa."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        factors: tuple[int, ...] = {aten.convolution.default: (0, 1)}.get(func, ())
        if func in _PRODUCTS:
            factors = (len(args) - 2, len(args) - 1)
        elif "scaled_dot_product" in func.__name__ and "backward" not in func.__name__:
            factors = (0, 1, 2)
        args = [_truncated(arg) if at in factors else arg for at, arg in enumerate(args)]
        return func(*args, **(kwargs or {}))


def _truncated(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    return (tensor.view(torch.int32) & -0x2000).view(torch.float32)


class EmptyIsZero(Mode):
    """Shows which results come from memory that nothing wrote."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if "empty" in func.__name__ else result
