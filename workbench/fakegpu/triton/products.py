"""`tl.dot`, with the precision of the matrix instruction that it becomes."""

import ml_dtypes
import numpy as np

from workbench.fakegpu.triton.lowering import Lowering
from workbench.fakegpu.triton.values import TYPES, Array, is_float, upcast

_TF32_BITS, _FP8_SUM_BITS = 10, 13  # After the binary point.
_HALF_STEP, _FP8_STEP = 16, 32  # How many products one instruction sums.
_WGMMA_ROWS = 64


def sums_imprecisely(left: Array, total: Array, most_imprecise: int, lowering: Lowering) -> bool:
    is_allowed = most_imprecise >= _FP8_STEP or total.dtype == np.float16
    is_fp8 = left.itemsize == 1 and is_float(left.dtype)
    return lowering.multiplies_in_fp8 and is_fp8 and is_allowed and left.shape[-2] >= _WGMMA_ROWS


def dot(
    left: Array, right: Array, total: Array, precision: str, most_imprecise: int, lowering: Lowering
) -> Array:
    """`most_imprecise` is Triton's `max_num_imprecise_acc`."""
    if not is_float(left.dtype):
        exact = (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64) + total
        if lowering.saturates_integer_products:
            exact = exact.clip(-(2**31), 2**31 - 1)
        return exact.astype(np.int32)
    if sums_imprecisely(left, total, most_imprecise, lowering):
        return _fp8_dot(left, right, total, most_imprecise)
    if total.dtype == np.float16 and not lowering.is_amd:  # Each instruction rounds its sum.
        for step in _steps(0, left.shape[-1], _HALF_STEP):
            total = (_product(left[..., step], right[..., step, :]) + total).astype(np.float16)
        return total
    if left.dtype == np.float32 and precision == "BF16x3":
        return _in_three_parts(left, right) + total
    if left.dtype == np.float32 and precision == "TF32" and lowering.multiplies_in_tf32:
        left, right = _keeping_bits(left, _TF32_BITS), _keeping_bits(right, _TF32_BITS)
    return (_product(left, right) + total).astype(total.dtype, copy=False)


def _product(left: Array, right: Array) -> Array:
    return np.ascontiguousarray(upcast(left)) @ np.ascontiguousarray(upcast(right))


def _steps(start: int, end: int, size: int) -> list[slice]:
    return [slice(at, min(at + size, end)) for at in range(start, end, size)]


def _keeping_bits(data: Array, count: int) -> Array:
    """Float32 with only the first `count` bits of its mantissa."""
    return (data.view(np.int32) & -(1 << 23 - count)).view(np.float32)


def _in_three_parts(left: Array, right: Array) -> Array:
    """Each factor is the sum of two bfloat16s, and the product of the small two is left out."""
    high_left, high_right = (each.astype(TYPES["bf16"]) for each in (left, right))
    low_left = (left - upcast(high_left)).astype(TYPES["bf16"])
    low_right = (right - upcast(high_right)).astype(TYPES["bf16"])
    small = _product(low_left, high_right) + _product(high_left, low_right)
    return _product(high_left, high_right) + np.where(np.isnan(small), 0, small)


def _fp8_dot(left: Array, right: Array, total: Array, most_imprecise: int) -> Array:
    def accumulated(start: int, end: int, so_far: Array) -> Array:
        for step in _steps(start, end, _FP8_STEP):
            so_far = _fp8_instruction(left[..., step], right[..., step, :], so_far)
        return so_far

    depth = left.shape[-1]
    if most_imprecise > depth or total.dtype == np.float16:
        return accumulated(0, depth, total)
    for part in _steps(0, depth, -(-most_imprecise // _FP8_STEP) * _FP8_STEP):
        total = total + accumulated(part.start, part.stop, np.zeros(1, np.float32))
    return total


def _fp8_instruction(left: Array, right: Array, total: Array) -> Array:
    """Every term is cut off 13 bits below the largest exponent among them, and so is their sum.

    NVIDIA does not document this. Xie and others measured it (MMA-Sim, arXiv 2511.10909).
    """
    plain = _product(left, right) + total
    left_powers, right_powers = _power_of_two(left), _power_of_two(right)
    left, right, terms = upcast(left), upcast(right), range(left.shape[-1])
    largest = np.maximum(_power_of_two(total), np.full_like(plain, 2.0**-100))
    for k in terms:
        np.maximum(largest, left_powers[..., k, None] * right_powers[..., k, None, :], out=largest)
    scale = 2**_FP8_SUM_BITS / largest
    units = np.trunc(total * scale)
    for k in terms:
        units += np.trunc(left[..., k, None] * right[..., k, None, :] * scale)
    summed = units / scale
    if total.dtype == np.float32:
        summed = _keeping_bits(summed, _FP8_SUM_BITS)
    return np.where(np.isfinite(plain), summed, plain).astype(total.dtype, copy=False)


def _power_of_two(data: Array) -> Array:
    """Two to the exponent that each number is stored with, and zero for zero."""
    power, least = _keeping_bits(np.abs(upcast(data)), 0), ml_dtypes.finfo(data.dtype).tiny
    return np.where(power == 0, power, np.maximum(power, np.float32(least)))
