"""Conversions from floats, as the chips' instructions make them."""

from typing import Any

import ml_dtypes
import numpy as np

from workbench.fakegpu.triton.lowering import Lowering
from workbench.fakegpu.triton.values import TYPES, Array, unsigned, upcast

_HALF, _BF16, _E4M3, _E5M2 = (TYPES[name] for name in ("half", "bf16", "fp8e4nv", "fp8e5"))


def to_float(data: Array, kind: np.dtype[Any], toward_zero: bool, lowering: Lowering) -> Array:
    if kind == _BF16 and (data.dtype == _E5M2 or (data.dtype == _E4M3 and lowering.is_amd)):
        return _rescaled(data).astype(kind)
    if toward_zero:
        return _toward_zero(upcast(data), kind)
    if kind == _E5M2 and lowering.rounds_e5m2_by_adding and data.dtype != _BF16:
        bits = unsigned(_toward_zero(upcast(data), _HALF))
        return ((bits + 0x80) >> 8).astype(np.uint8).view(kind)
    data = upcast(data)
    if kind.itemsize == 1:  # These saturate, even an infinity.
        most = float(ml_dtypes.finfo(kind).max)
        data = np.clip(data, -most, most)
    return data.astype(kind)


def _toward_zero(data: Array, kind: np.dtype[Any]) -> Array:
    rounded = data.astype(kind)
    return (unsigned(rounded) - (np.abs(upcast(rounded)) > np.abs(data))).view(kind)


def _rescaled(data: Array) -> Array:
    """Fp8's bits are moved into a wider float and scaled, so an infinity or NaN ends up finite."""
    limits, bits = ml_dtypes.finfo(data.dtype), unsigned(data).astype(np.uint32)
    moved = (bits & 0x80) << 24 | (bits & 0x7F) << 23 - limits.nmant
    return moved.view(np.float32) * np.float32(2.0 ** (126 + limits.minexp))


def to_integer(
    data: Array, kind: np.dtype[Any], is_signed: bool, lowering: Lowering
) -> tuple[Array, Array]:
    """Toward zero. Also gives the lanes whose value is not in the type's range.

    An instruction saturates to the range of its register. That may be wider than the type.
    """
    wanted = register = np.dtype(f"{'i' if is_signed else 'u'}{kind.itemsize}")
    if kind.itemsize < 4:
        size = 4 if lowering.is_amd else 2
        is_widened_with_sign = lowering.is_amd and kind.itemsize == 1
        register = np.dtype(f"{'i' if is_widened_with_sign else wanted.kind}{size}")
    limits, whole = np.iinfo(register), np.trunc(data.astype(np.float64))
    is_over, is_under = whole >= limits.max + 1.0, whole < limits.min
    result = np.where(is_over | is_under | np.isnan(whole), 0, whole).astype(register)
    result[is_over], result[is_under] = limits.max, limits.min
    if not lowering.is_amd and 8 in (data.itemsize, kind.itemsize):
        unsigned(result)[np.isnan(whole)] = 1 << limits.bits - 1
    if lowering.is_amd and kind.itemsize == 8:  # No instruction: two halves are converted apart.
        return result.view(kind), is_over | is_under
    kept = result.astype(wanted)
    return kept.view(kind), kept != result
