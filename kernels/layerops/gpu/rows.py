"""Prepares tensors for kernels that take rows."""

from torch import Tensor


def as_rows(x: Tensor) -> Tensor:
    """A matrix with packed rows: a view if there is one."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()
