"""The tolerance: an output's normalized error against the fp64 reference, and its limit."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

_BIAS_ELEMENTS, _BIAS_ROWS = 4096, 16


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1] if tensor.ndim else 1)


def evenly_spaced(count: int, most: int) -> Tensor:
    """The rows that stand for all of them, where the fp64 reference would take too long."""
    return torch.linspace(0, count - 1, min(count, max(most, 1))).long()


def error_normalizer(fp64: Tensor, compared: Tensor | None, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    counts = fp64.new_full((len(fp64), 1), fp64.shape[1])
    if compared is not None:
        fp64, counts = fp64.where(compared, 0), compared.sum(1, keepdim=True)
    squares = torch.linalg.vector_norm(fp64, dim=1, keepdim=True).square()
    row_rms = (squares / counts.clamp(min=1)).sqrt()
    tensor_rms = (squares.sum() / counts.sum().clamp(min=1)).sqrt()
    # No format resolves less than its subnormal step, and devices flush float32 subnormals.
    step = max(limits.smallest_normal * limits.eps, torch.finfo(torch.float32).smallest_normal)
    floor = max(limits.eps / 8, 1e-6) * row_rms + 2**-23 * tensor_rms + step
    return fp64.abs().mul_(limits.eps).add_(floor)


@dataclass
class Tolerance:
    """What one output is held to. All its tensors but `reference` are flattened to rows."""

    reference: Tensor
    fp64: Tensor
    compared: Tensor | None = None  # Where both are finite, unless that is everywhere.
    special: Tensor | None = None  # Where both are NaN, or the same infinity.
    scale: Tensor | None = None  # sign(fp64) / normalizer, for floats.
    error: float = 0.0  # The reference's own largest.
    bias: float = 0.0
    # From alternative references, which run only for an output that is about to fail.
    wider_limit: float = 0.0
    wider_bias: float = 0.0
    alternatives: list[Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, reference: Tensor, fp64: Tensor, free: Tensor | None = None) -> "Tolerance":
        """`free` marks elements that may hold anything."""
        tolerance = cls(reference, as_rows(fp64))
        if not reference.is_floating_point() or reference.numel() == 0:
            return tolerance
        fp64 = tolerance.fp64 = tolerance.fp64.double()
        rows = as_rows(reference).double()
        if free is not None or not math.isfinite((rows.sum() + fp64.sum()).item()):
            bound = ~as_rows(free) if free is not None else True
            tolerance.compared = fp64.isfinite() & rows.isfinite() & bound
            agree = (fp64.isnan() & rows.isnan()) | (fp64.isinf() & (fp64 == rows))
            tolerance.special = agree & bound
        normalizer = error_normalizer(fp64, tolerance.compared, reference.dtype)
        tolerance.scale = normalizer.reciprocal_().copysign_(fp64).float()
        errors = tolerance.errors(rows)
        tolerance.error, tolerance.bias = largest(errors), abs(errors.mean().item())
        return tolerance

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
        """Normalized, positive away from zero. Not finite where finiteness is wrong."""
        rows = as_rows(output)
        if self.scale is None:
            right = rows == as_rows(self.reference)
            for other in (self.fp64, *self.alternatives):
                right |= rows == other
            return torch.where(right, 0.0, (rows.double() - self.fp64.double()).abs())
        errors = rows.to(torch.float64, copy=True).sub_(self.fp64).float().mul_(self.scale)
        if self.compared is None or self.special is None:
            return errors
        rows = rows.double()
        kept = (rows == self.fp64) | (rows.isnan() & self.fp64.isnan())
        return errors.where(self.compared, 0).masked_fill_(self.special & ~kept, math.nan)

    def errors_near_overflow(self, output: Tensor) -> Tensor:
        """As `errors`, with infinity right where an allowed error would pass the largest float."""
        errors = self.errors(output)
        if self.scale is None:
            return errors
        room = (torch.finfo(self.reference.dtype).max - self.fp64.abs()) * self.scale.abs()
        return errors.masked_fill_((errors == math.inf) & (room <= self.limit), 0)

    @property
    def nbytes(self) -> int:
        parts = (self.reference, self.fp64, self.compared, self.special, self.scale)
        return sum(part.nbytes for part in parts if part is not None)


class PooledBias:
    """The mean error of outputs, over as many calls as it takes to show.

    One rounding of a row's scale moves the whole row, so rows are the samples.
    """

    def __init__(self) -> None:
        self._rows, self._elements = torch.empty(0, device="cpu"), 0

    def add(self, tolerance: Tolerance, output: Tensor) -> None:
        """Only floats of up to 16 bits count: in a wider one, the order of a sum would show."""
        if tolerance.scale is not None and output.itemsize <= 2:
            means = tolerance.errors(output).nan_to_num(0, 0, 0).mean(1)
            self._rows = torch.cat((self._rows, means))
            self._elements += output.numel()

    @property
    def mean(self) -> float:
        return self._rows.mean().item() if self._elements else 0.0

    @property
    def has_enough(self) -> bool:
        return self._elements >= _BIAS_ELEMENTS and len(self._rows) >= _BIAS_ROWS

    def fault(self, limit: float) -> str:
        """What is wrong with the errors, if their mean is surely past the limit."""
        if not self.has_enough:
            return ""
        if not abs(self.mean) - 3 * self._rows.std().item() / len(self._rows) ** 0.5 > limit:
            return ""
        side, size = "toward" if self.mean < 0 else "away from", abs(self.mean)
        return f"are biased {side} zero: mean normalized error {size:.2f}, tolerance {limit:.2f}"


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
