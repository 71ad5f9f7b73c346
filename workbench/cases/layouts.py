"""Puts a case's tensors on the device, in its layout, with guard bands of NaN around them."""

import ctypes
import math
import mmap
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.cases.input_factory import Inputs
from workbench.cases.outputs import Outputs
from workbench.core.errors import KernelFault

AS_GIVEN = "as given"  # A layout: the strides that a model's own tensor has.
_GUARD = 64
_FAR = 2**31
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MIXED = ("sliced", "strided", "transposed", "unaligned")
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0)
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class CannotAllocate(Exception):
    pass


def bits(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.view(_INTEGERS[tensor.itemsize])


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.is_cpu and tensor.is_contiguous()
    return is_dense and not (tensor.is_neg() or tensor.is_conj()) and tensor.data_ptr() != 0


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.dtype, a.shape) == (b.dtype, b.shape) and _is_plain(a) and _is_plain(b):
        # This also runs beside a candidate, which may have replaced any of torch's ops.
        return not _memcmp(a.data_ptr(), b.data_ptr(), a.nbytes)
    return a.dtype == b.dtype and (a.is_meta or torch.equal(bits(a), bits(b)))


def same_outputs(a: Outputs, b: Outputs) -> bool:
    return a.keys() == b.keys() and all(same_bits(a[name], b[name]) for name in a)


def _strides(shape: torch.Size, layout: str, ordinal: int) -> list[int]:
    order, room = list(range(len(shape))), [max(size, 1) for size in shape]
    step = 2 if layout == "strided" else 1
    if layout == "sliced" and len(shape) > 1:  # Differently for each tensor: they share no stride.
        room[-1] += 16 * (ordinal + 1)
        room[-2] += len(shape) > 2
    elif layout == "unaligned" and shape:
        room[-1] += 1
    elif layout == "transposed":
        order[-2:] = order[-2:][::-1]
    elif layout == "permuted":  # Heads and tokens swapped, as attention leaves them.
        order[-3:-1] = order[-3:-1][::-1]
    strides = [0] * len(shape)
    for dim in reversed(order):
        strides[dim], step = step, step * room[dim]
    if len(shape) > 1 and layout == "broadcast":
        strides[0] = 0
    if len(shape) > 1 and layout == "far_apart" and shape[0] > 1:
        strides[0] = max(strides[0], 16 * math.ceil(_FAR / 16 / (shape[0] - 1)))
    return strides


def _untouched(count: int, dtype: torch.dtype, torch_device: torch.device) -> Tensor:
    try:
        if torch_device.type != "cpu":
            return torch.empty(count, dtype=dtype, device=torch_device)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, flags), dtype=dtype)
    except (OSError, torch.OutOfMemoryError):
        raise CannotAllocate(f"cannot allocate {count * dtype.itemsize / 2**30:.0f} GB") from None


class GuardedTensor:
    """One argument, and what it takes to see whether a call touched it or its surroundings."""

    def __init__(
        self, source: Tensor, layout: str, ordinal: int, torch_device: torch.device
    ) -> None:
        is_kept = layout == AS_GIVEN and 0 not in source.stride()
        strides = source.stride() if is_kept else _strides(source.shape, layout, ordinal)
        self._geometry = (source.shape, tuple(strides), _GUARD + (layout == "unaligned"))
        span = sum(max(size - 1, 0) * stride for size, stride in zip(source.shape, strides))
        self._is_guarded = layout != "far_apart" and torch_device.type != "meta"
        count = span + 2 * _GUARD + 2
        if self._is_guarded:
            filler = math.nan if source.is_floating_point() or source.is_complex() else 85
            self._buffer = torch.full((count,), filler, dtype=source.dtype, device=torch_device)
        else:
            self._buffer = _untouched(count, source.dtype, torch_device)
        self.tensor = self._within(self._buffer).detach()
        self.fill(source)

    def _within(self, buffer: Tensor) -> Tensor:
        return buffer.as_strided(*self._geometry)

    def fill(self, source: Tensor) -> None:
        rows = slice(1) if self._geometry[1][:1] == (0,) else ...
        self.tensor.detach()[rows].copy_(source[rows])
        self._before = (self._buffer if self._is_guarded else self.tensor.detach()).clone()

    def require_intact(self, name: str, may_be_written: bool = False) -> None:
        """Raises KernelFault if a call has changed it, or has written beside it."""
        tensor = self.tensor
        if (tensor.shape, tensor.stride(), tensor.storage_offset()) != self._geometry:
            raise KernelFault(
                "changed_input", f"it changed the shape or strides of its input, {name}"
            )
        now = self._buffer if self._is_guarded else tensor
        if tensor.is_meta or same_bits(now, self._before):
            return
        if self._is_guarded:
            bits(self._within(restored := self._before.clone())).copy_(bits(tensor))
            if not same_bits(restored, now):
                raise KernelFault("out_of_bounds", f"it wrote outside its input, {name}")
        if not may_be_written:
            raise KernelFault("changed_input", f"it overwrote its input, {name}")


@dataclass
class PlacedInputs:
    inputs: Inputs
    parts: dict[str, GuardedTensor]

    def refill(self, inputs: Inputs) -> None:
        for name, part in self.parts.items():
            part.fill(inputs.values[name])


def place_inputs(
    inputs: Inputs, layout: str, torch_device: torch.device, written: Collection[str] = ()
) -> PlacedInputs:
    """Weights and tables stay contiguous, unless the layout is `mixed`."""
    parts = {}
    for ordinal, (name, role) in enumerate(inputs.roles.items()):
        source, own = inputs.values[name], layout
        if layout == "mixed":
            own = "strided" if source.ndim == 1 else _MIXED[ordinal % len(_MIXED)]
        elif role in ("weight", "table") or (layout == "broadcast" and name in written):
            own = "contiguous"
        parts[name] = GuardedTensor(source, own, ordinal, torch_device)
    return PlacedInputs(inputs.replaced({n: part.tensor for n, part in parts.items()}), parts)


def laid_out_on_meta(inputs: Inputs, layout: str) -> Inputs:
    """With the layout's strides, and no memory."""
    meta = inputs.replaced({name: tensor.to("meta") for name, tensor in inputs.tensors().items()})
    return place_inputs(meta, layout, torch.device("meta")).inputs
