"""Each op as an `nn.Module`, under vLLM's name for it. A layer holds weights, and no kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

import layerops

_ops: Any = layerops  # They are made at import, where a type checker cannot see them.


class _Norm(Module):
    _INITIAL_WEIGHT = 1.0

    def __init__(self, hidden_size: int, eps: float = 1e-6, **factory: Any) -> None:
        super().__init__()
        self.eps = float(eps)
        self.weight = Parameter(torch.full((hidden_size,), self._INITIAL_WEIGHT, **factory))

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class RMSNorm(_Norm):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """Given a residual, it gives the norm of the sum, and the sum."""
        if residual is None:
            return _ops.rms_norm(x, self.weight, self.eps)
        return _ops.fused_add_rms_norm(x, residual, self.weight, self.eps)


class GemmaRMSNorm(_Norm):
    _INITIAL_WEIGHT = 0.0

    def forward(self, x: Tensor) -> Tensor:
        return _ops.gemma_rms_norm(x, self.weight, self.eps)


class LayerNorm(_Norm):
    def __init__(self, hidden_size: int, eps: float = 1e-5, **factory: Any) -> None:
        super().__init__(hidden_size, eps, **factory)
        self.bias = Parameter(torch.zeros(hidden_size, **factory))

    def forward(self, x: Tensor) -> Tensor:
        return _ops.layer_norm(x, self.weight, self.bias, self.eps)


class SiluAndMul(Module):
    def forward(self, x: Tensor) -> Tensor:
        return _ops.silu_and_mul(x)


class GeluAndMul(Module):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        if approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return (_ops.gelu_tanh_and_mul if self.approximate == "tanh" else _ops.gelu_and_mul)(x)


class NewGELU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return _ops.gelu_new(x)


class FastGELU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return _ops.gelu_fast(x)


class QuickGELU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return _ops.quick_gelu(x)


class RotaryEmbedding(Module):
    cos_sin_cache: Tensor

    def __init__(
        self,
        head_size: int,
        rotary_dim: int | None = None,
        max_position_embeddings: int = 8192,
        base: float = 10_000,
        is_neox_style: bool = True,
        **factory: Any,
    ) -> None:
        super().__init__()
        rotary_dim = head_size if rotary_dim is None else rotary_dim
        if rotary_dim % 2 or not 0 < rotary_dim <= head_size:
            raise ValueError(f"rotary_dim must be even, from 2 to {head_size}, not {rotary_dim}")
        self.head_size, self.is_neox_style = head_size, is_neox_style
        rates = 1 / base ** (torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim)
        angles = torch.outer(torch.arange(max_position_embeddings, dtype=torch.float32), rates)
        cache = torch.cat((angles.cos(), angles.sin()), -1)
        cache = cache.to(factory.get("device"), factory.get("dtype") or torch.get_default_dtype())
        self.register_buffer("cos_sin_cache", cache, persistent=False)

    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Query and key are [..., heads, head_size], or [..., heads * head_size], by position."""
        heads = (
            x.flatten(positions.ndim).flatten(0, -2).unflatten(1, (-1, self.head_size))
            for x in (query, key)
        )
        rotated = _ops.rotary_embedding(
            positions.flatten(), *heads, self.cos_sin_cache, self.is_neox_style
        )
        return rotated[0].reshape(query.shape), rotated[1].reshape(key.shape)
