"""Whether a tensor's values lie in its storage, where a kernel on raw pointers looks for them."""

import operator
import re
from functools import reduce

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _dispatch_keys

_PLAIN_KEY = re.compile(
    "(Autograd|Autocast)?(CPU|CUDA|HIP|XPU|HPU|MPS|MTIA|Meta|PrivateUse1)|ADInplaceOrView"
)
# Any other dispatch key changes what the memory means: a pending negation, a sparse layout, a
# wrapper, or something that torch has yet to add.
PLAIN_KEYS: int = reduce(
    operator.or_,
    (
        DispatchKeySet(key).raw_repr()
        for name, key in DispatchKey.__members__.items()
        if _PLAIN_KEY.fullmatch(name)
    ),
)


def _has_plain_keys(tensor: Tensor) -> bool:
    return not _dispatch_keys(tensor).raw_repr() & ~PLAIN_KEYS


def _fits_its_storage(tensor: Tensor) -> bool:
    span = tensor.numel()
    if span and not tensor.is_contiguous():
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    end = (tensor.storage_offset() + span) * tensor.itemsize
    return not span or end <= tensor.untyped_storage().nbytes()


def is_readable(tensor: Tensor) -> bool:
    return _has_plain_keys(tensor) and _fits_its_storage(tensor)


def seems_readable(tensor: Tensor) -> bool:
    """A quicker test, for each call on a GPU. It sees a storage that is freed, but not shrunk."""
    try:
        return (
            not (tensor.is_neg() or tensor.is_nested) and tensor.untyped_storage().data_ptr() != 0
        )
    except RuntimeError:  # It is sparse, or a wrapper.
        return False


def require_storage(name: str, tensor: Tensor) -> None:
    """Sharding and offloading free a tensor's storage, and torch itself may then crash on it."""
    if _has_plain_keys(tensor) and not _fits_its_storage(tensor):
        raise ValueError(f"{name} has no values: its storage was freed or shrunk")


def materialized(tensor: Tensor) -> Tensor:
    """With the values that torch keeps implicit, as for a negated view, made explicit."""
    if tensor._is_zerotensor():
        return torch.zeros_like(tensor)
    return tensor.resolve_conj().resolve_neg()
