"""The rule: how far an output is from the truth, in units that need no tolerance."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

BIAS_ELEMENTS, BIAS_ROWS = 4096, 16


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1] if tensor.ndim else 1)


def unit_of(truth: Tensor, judged: Tensor | None, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    counts = truth.new_full((len(truth), 1), truth.shape[1])
    if judged is not None:
        truth, counts = truth.where(judged, 0), judged.sum(1, keepdim=True)
    squares = torch.linalg.vector_norm(truth, dim=1, keepdim=True).square()
    row_rms = (squares / counts.clamp(min=1)).sqrt()
    tensor_rms = (squares.sum() / counts.sum().clamp(min=1)).sqrt()
    # No format resolves less than its subnormal step, and devices flush float32 subnormals.
    step = max(limits.smallest_normal * limits.eps, torch.finfo(torch.float32).smallest_normal)
    floor = max(limits.eps / 8, 1e-6) * row_rms + 2**-23 * tensor_rms + step
    return truth.abs().mul_(limits.eps).add_(floor)


@dataclass
class Standard:
    """What one output is held to. All its tensors but `reference` are flattened to rows."""

    reference: Tensor
    truth: Tensor
    judged: Tensor | None = None  # Where both are finite, unless that is everywhere.
    special: Tensor | None = None  # Where both are NaN, or the same infinity.
    scale: Tensor | None = None  # sign(truth) / unit, for floats.
    error: float = 0.0  # The reference's own largest.
    bias: float = 0.0
    # From second opinions, which are only sought for an output that is about to fail.
    wider_limit: float = 0.0
    wider_bias: float = 0.0
    alternatives: list[Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, reference: Tensor, truth: Tensor, free: Tensor | None = None) -> "Standard":
        """`free` marks elements that may hold anything."""
        standard = cls(reference, as_rows(truth))
        if not reference.is_floating_point() or reference.numel() == 0:
            return standard
        truth = standard.truth = standard.truth.double()
        rows = as_rows(reference).double()
        if free is not None or not math.isfinite((rows.sum() + truth.sum()).item()):
            bound = ~as_rows(free) if free is not None else True
            standard.judged = truth.isfinite() & rows.isfinite() & bound
            agree = (truth.isnan() & rows.isnan()) | (truth.isinf() & (truth == rows))
            standard.special = agree & bound
        unit = unit_of(truth, standard.judged, reference.dtype)
        standard.scale = unit.reciprocal_().copysign_(truth).float()
        errors = standard.errors(rows)
        standard.error, standard.bias = largest(errors), abs(errors.mean().item())
        return standard

    @property
    def limit(self) -> float:
        return self.limit_for(self.error)

    def limit_for(self, error: float) -> float:
        # Four steps of an 8-bit float would be half the value.
        return 1.5 * error + 0.25 if self.reference.itemsize == 1 else 4 * error + 2

    @property
    def bias_limit(self) -> float:
        return bias_limit_for(max(self.bias, self.wider_bias))

    def errors(self, output: Tensor) -> Tensor:
        """In units, positive away from zero. Not finite where the output wrongly is, or is not."""
        rows = as_rows(output)
        if self.scale is None:
            right = rows == as_rows(self.reference)
            for other in (self.truth, *self.alternatives):
                right |= rows == other
            return torch.where(right, 0.0, (rows.double() - self.truth.double()).abs())
        errors = rows.to(torch.float64, copy=True).sub_(self.truth).float().mul_(self.scale)
        if self.judged is None or self.special is None:
            return errors
        rows = rows.double()
        kept = (rows == self.truth) | (rows.isnan() & self.truth.isnan())
        return errors.where(self.judged, 0).masked_fill_(self.special & ~kept, math.nan)

    def errors_near_overflow(self, output: Tensor) -> Tensor:
        """As `errors`, with infinity right where an allowed error would pass the largest float."""
        errors = self.errors(output)
        if self.scale is None:
            return errors
        room = (torch.finfo(self.reference.dtype).max - self.truth.abs()) * self.scale.abs()
        return errors.masked_fill_((errors == math.inf) & (room <= self.limit), 0)

    @property
    def nbytes(self) -> int:
        parts = (self.reference, self.truth, self.judged, self.special, self.scale)
        return sum(part.nbytes for part in parts if part is not None)


def leaning(row_means: Tensor, limit: float) -> tuple[float, str]:
    """The bias of some errors, and what is wrong with it, if it is surely past the limit.

    One rounding of a row's scale moves the whole row, so rows are the samples.
    """
    bias, doubt = row_means.mean().item(), 3 * row_means.std().item() / len(row_means) ** 0.5
    if not abs(bias) - doubt > limit:
        return bias, ""
    side = "toward" if bias < 0 else "away from"
    return bias, f"lean {side} zero: by {abs(bias):.2f} units on average, where {limit:.2f} pass"


def bias_limit_for(reference_bias: float) -> float:
    return 2 * abs(reference_bias) + 0.15


def largest(errors: Tensor) -> float:
    """Infinite if any is not finite."""
    if errors.numel() == 0:
        return 0.0
    low, high = (float(end) for end in errors.aminmax())
    return math.inf if math.isnan(high) else max(-low, high)


def largest_finite(errors: Tensor) -> float:
    return largest(errors.nan_to_num(0, 0, 0))
