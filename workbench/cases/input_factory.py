"""Makes the tensors of one case, contiguous and on the host."""

import zlib
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from workbench.cases import values
from workbench.core.case import Case

Role = Literal["activation", "weight", "table", "gradient"]


@dataclass(frozen=True)
class Inputs:
    """A call's arguments by name, and the role of each tensor among them."""

    values: dict[str, Any]
    roles: dict[str, Role] = field(default_factory=dict)

    def tensors(self) -> dict[str, Tensor]:
        return {name: self.values[name] for name in self.roles}

    def replaced(self, values: dict[str, Any]) -> "Inputs":
        return Inputs(self.values | values, self.roles)


def _spread(rows: int, dims: int) -> tuple[int, ...]:
    """`rows` as a product of this many sizes."""
    if dims <= 1:
        return (rows,) * dims
    factor = next((factor for factor in (2, 3, 5, 7) if rows % factor == 0), 1)
    return factor, *_spread(rows // factor, dims - 1)


class CaseInputFactory:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.dtype: torch.dtype = getattr(torch, case.dtype)
        self.random = torch.Generator().manual_seed(
            zlib.crc32(repr((case.seed, case.settings, case.values)).encode())
        )
        self._made: list[tuple[Tensor, Role]] = []

    def role_of(self, tensor: Tensor) -> Role:
        return next((role for made, role in self._made if made is tensor), "table")

    def keep(self, tensor: Tensor, role: Role, dtype: torch.dtype | None = None) -> Tensor:
        is_batched = role in ("activation", "gradient") and tensor.ndim > 1
        if is_batched and self.case.layout == "broadcast":
            tensor = tensor[:1].expand(tensor.shape)
        tensor = tensor.to(dtype or self.dtype).contiguous()
        self._made.append((tensor, role))
        return tensor

    def draw(self, shape: tuple[int, ...]) -> Tensor:
        ordinal = sum(role == "activation" for _, role in self._made)
        return values.activation(self.case.values, shape, ordinal, self.random)

    def activation(self, *shape: int) -> Tensor:
        return self.keep(self.draw(shape), "activation")

    def rows(self, rows: int, width: int) -> Tensor:
        return self.activation(*_spread(rows, self.case.rank - 1), width)

    def weight(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        usual = mean + std * torch.randn(shape, generator=self.random)
        return self.keep(values.weight(self.case.weights, usual, self.random), "weight")

    def integers(self, *shape: int, low: int, high: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high, shape, dtype=dtype, generator=self.random)

    def table(self, values: Tensor) -> Tensor:
        return values.to(self.dtype) if values.is_floating_point() else values
