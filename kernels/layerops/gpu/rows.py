"""Prepares tensors for kernels that take rows."""

from torch import Tensor


def as_rows(x: Tensor) -> tuple[Tensor, int]:
    """`x` with its rows contiguous and evenly spaced, and their stride. It is copied if need be."""
    if x.is_contiguous():
        return x, x.shape[-1]
    rows = x.reshape(-1, x.shape[-1])
    return (rows, rows.stride(0)) if rows.stride(1) == 1 else as_rows(rows.contiguous())
