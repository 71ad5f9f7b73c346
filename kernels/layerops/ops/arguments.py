"""Argument checks that several ops make. They run before any pointer is touched."""

from torch import Tensor


def require_float(name: str, tensor: Tensor, rank: int | None = None) -> None:
    if not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1:
        raise TypeError(f"{name} must be a float of 16 bits or more, not {tensor.dtype}")
    if tensor.ndim == 0 if rank is None else tensor.ndim != rank:
        raise ValueError(f"{name} must have {rank or '1 or more'} dimensions, not {tensor.ndim}")


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    """`tensor` has this shape and lives where `x` does."""
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but the input is on {x.device}")


def require_like(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    """As `require_shape`, and in the dtype of `x` too."""
    require_shape(name, tensor, shape, x)
    if tensor.dtype != x.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but the input is {x.dtype}")


def require_norm(x: Tensor, weight: Tensor, eps: float) -> None:
    """One weight for each column, in any float dtype."""
    require_float("x", x)
    require_float("weight", weight)
    require_shape("weight", weight, x.shape[-1:], x)
    if not isinstance(eps, int | float):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    if not eps >= 0:
        raise ValueError(f"eps must be zero or more, not {eps}")
