"""What an op's `spec.py` declares. Cases, widgets and benchmarks all follow from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def widened(x: Tensor) -> Tensor:
    """In float32, or in float64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclass(frozen=True)
class Dim:
    """A named size: its value in an ordinary small case, and the sizes worth a case each."""

    default: int
    edge_cases: tuple[int, ...]
    step: int = 1
    is_batch: bool = False


ROWS = Dim(19, (0, 1, 2, 3, 8, 16, 33, 64, 129, 1025, 70_000), is_batch=True)
WIDTH = Dim(576, (1, 2, 3, 8, 31, 64, 100, 129, 768, 1024, 2049, 4096, 5120, 8192, 8193, 32_771))


def timed_rows(*widths: int) -> tuple[dict[str, int], ...]:
    """From one row to 8192, or to as many as keep a tensor within 2**26 elements."""
    return tuple(
        {"rows": min(rows, 2 ** (2**26 // width).bit_length() // 2), "width": width}
        for rows in (1, 16, 128, 1024, 8192)
        for width in widths
    )


TIMED_ROWS = timed_rows(576, 1001, 4096, 8192)


class Cost(NamedTuple):
    """The least a call must move and compute."""

    bytes: int
    flops: int


class InputFactory(Protocol):
    """Makes an op's tensors. The caller decides their values, layout and device."""

    dtype: torch.dtype

    def activation(self, *shape: int) -> Tensor:
        """Data that flows through a model, of exactly this rank."""

    def rows(self, rows: int, width: int) -> Tensor:
        """An activation whose rows may be spread over several leading dimensions."""

    def weight(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        """A learned parameter."""

    def integers(self, *shape: int, low: int, high: int, dtype: torch.dtype) -> Tensor:
        """Uniform in [low, high)."""

    def table(self, values: Tensor) -> Tensor:
        """A constant that takes no gradient; floats are cast to the case's dtype."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """An op's definition.

    `inputs(make, **settings)`, `cost(itemsize, **settings)` and `allows(**settings)` take the
    dimensions and options by name. The first value of an option is its default.
    """

    reference: Callable[..., Any]
    validate: Callable[..., None]
    dims: Mapping[str, Dim]
    inputs: Callable[..., tuple[Any, ...]]
    cost: Callable[..., Cost]
    timed: tuple[Mapping[str, Any], ...]
    options: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    allows: Callable[..., bool] = lambda **settings: True
    # How many of the first arguments share free leading dimensions with the outputs.
    rowwise: int = 0
    # How many of the first arguments have the batch as their first dimension, if not those.
    with_batch: int = 0
    # Other places where correct kernels round. Their error counts beside the reference's.
    roundings: tuple[Callable[..., Any], ...] = ()
    # The op without its mask: a NaN that reaches only this result may or may not reach the op's.
    unmasked: Callable[..., Any] | None = None
    # torch's own fused op: a peer in timings.
    aten: Callable[..., Any] | None = None

    @property
    def batched(self) -> int:
        return self.rowwise or self.with_batch

    @property
    def name(self) -> str:
        return self.reference.__name__
