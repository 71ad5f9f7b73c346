"""Elementwise arithmetic as the device does it: on floats, on wrapping integers, in libdevice."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from workbench.fakegpu.triton.lowering import Lowering
from workbench.fakegpu.triton.values import Array, is_float, unsigned, upcast

Function = Callable[..., Array]

_LEAST_NORMAL, _LOG2_E = np.finfo(np.float32).tiny, np.float32(np.log2(np.e))


def _float(function: Function) -> Function:
    """A half float is computed in float32, and rounded once."""
    return lambda *data: function(*map(upcast, data)).astype(data[0].dtype, copy=False)


def _compare(function: Function) -> Function:
    return lambda *data: function(*map(upcast, data))


def _integer(function: Function) -> Function:
    def apply(*data: Array) -> Array:
        if data[0].dtype == bool:
            return (function(*(each.view(np.int8) for each in data)) & 1).astype(bool)
        return function(*data)

    return apply


def _unsigned(function: Function) -> Function:
    return _integer(lambda *data: function(*map(unsigned, data)).view(data[0].dtype))


def _by_torch(function: Callable[..., torch.Tensor]) -> Function:
    return lambda *data: function(*(torch.tensor(each) for each in data)).numpy()


def _fma(a: Array, b: Array, c: Array) -> Array:
    product = a.astype(np.float64) * b
    rounded = product + c
    if a.itemsize < 8:
        return rounded
    # Float64 has nothing wider, so what the product and the sum each rounded away is added back.
    a_high, b_high = (
        (np.uint64(2**64 - 2**27) & unsigned(x) + 2**26).view(x.dtype) for x in (a, b)
    )
    a_low, b_low = a - a_high, b - b_high
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    added = rounded - product
    lost = lost + ((product - (rounded - added)) + (c - added))
    return np.where(np.isfinite(lost) & (lost != 0), rounded + lost, rounded)


def _remainder_by_quotient(a: Array, b: Array) -> Array:
    """NVIDIA's `%`. Unlike `fmod` it is not exact, since the quotient is rounded."""
    return np.where(np.isinf(b), a, _fma(-np.trunc(a / b), b, a))


def _fast_divide(a: Array, b: Array) -> Array:
    """By a reciprocal, which is zero where it would be subnormal."""
    return a / np.where(np.abs(b) > 2.0**126, b * np.inf, b)


def _exp(x: Array) -> Array:
    """The rounding of this product is most of the error for a large argument."""
    return np.exp2(x * _LOG2_E) if x.dtype == np.float32 else np.exp(x)


def _ordering_zeros(choose: Function, merge_signs: Function) -> Function:
    """For the chips, -0 is less than +0."""

    def apply(a: Array, b: Array) -> Array:
        chosen = choose(a, b)
        if chosen.all():
            return chosen
        return np.where(a == b, merge_signs(unsigned(a), unsigned(b)).view(a.dtype), chosen)

    return apply


def _without_sign(x: Array) -> Array:
    return (unsigned(x) & 2 ** (8 * x.itemsize - 1) - 1).view(x.dtype)


def _flushed(x: Array) -> Array:
    return x * (np.abs(x) >= _LEAST_NORMAL) if x.dtype == np.float32 else x


def flushing(function: Function) -> Function:
    """With zero for each subnormal float32, among the operands and in the result."""
    return lambda *data: _flushed(function(*map(_flushed, data)))


def _saturating_float16(function: Function) -> Function:
    return lambda *data: saturated_float16(function(*data), *data)


def saturated_float16(result: Array, *operands: Array) -> Array:
    """The largest float16 where one overflowed. An infinite operand still gives an infinity."""
    if result.dtype != np.float16:
        return result
    overflowed = np.isinf(result)
    for operand in operands:
        overflowed &= np.isfinite(operand)
    return np.where(overflowed, np.copysign(np.finfo(np.float16).max, result), result)


def _high_product(a: Array, b: Array) -> Array:
    wide = np.uint64 if a.itemsize < 8 else object
    return ((a.astype(wide) * b.astype(wide)) >> 8 * a.itemsize).astype(a.dtype)


def _rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(x)


_ORDERS = {"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal}
_ON_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp2", "log", "log2", "sin", "cos")},
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil")},
    **dict.fromkeys(("fdiv", "precise_divf", "approx_divf"), np.divide),
    "exp": _exp,
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "frem": np.fmod,
    "fneg": np.negative,
    "fma": _fma,
    "rsqrt": _rsqrt,
    "precise_sqrt": np.sqrt,
    "erf": _by_torch(torch.erf),
    "maximumf": _ordering_zeros(np.maximum, np.bitwise_and),
    "minimumf": _ordering_zeros(np.minimum, np.bitwise_or),
    "maxnumf": _ordering_zeros(np.fmax, np.bitwise_and),
    "minnumf": _ordering_zeros(np.fmin, np.bitwise_or),
}

# By the name of Triton's builder method, without its "create_".
ELEMENTWISE: dict[str, Function] = {
    **{name: _float(function) for name, function in _ON_FLOATS.items()},
    **{f"fcmpO{name}": _compare(order) for name, order in _ORDERS.items()},
    **{f"icmpS{name}": order for name, order in _ORDERS.items()},
    **{f"icmpU{n}": lambda a, b, f=f: f(unsigned(a), unsigned(b)) for n, f in _ORDERS.items()},
    "fabs": _without_sign,
    "fcmpOEQ": _compare(np.equal),
    "fcmpUNE": _compare(np.not_equal),
    "icmpEQ": np.equal,
    "icmpNE": np.not_equal,
    "add": _integer(np.add),
    "sub": _integer(np.subtract),
    "mul": _integer(np.multiply),
    "sdiv": _integer(lambda a, b: (a - np.fmod(a, b)) // b),  # Toward zero, as in C.
    "srem": _integer(np.fmod),
    "udiv": _unsigned(np.floor_divide),
    "urem": _unsigned(np.remainder),
    "shl": _integer(np.left_shift),
    "ashr": _integer(np.right_shift),
    "lshr": _unsigned(np.right_shift),
    "umulhi": _unsigned(_high_product),
    "maxsi": np.maximum,
    "minsi": np.minimum,
    "maxui": _unsigned(np.maximum),
    "minui": _unsigned(np.minimum),
    "iabs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def elementwise(name: str, lowering: Lowering) -> Function:
    """One of `ELEMENTWISE`, as this kernel's instructions compute it."""
    function = ELEMENTWISE[name]
    if lowering.is_amd:
        if name in ("fadd", "fsub", "fmul", "fma") and lowering.saturates_float16:
            return _saturating_float16(function)
        return flushing(function) if name in ("exp2", "sqrt", "rsqrt") else function
    if name in ("exp2", "sqrt", "rsqrt", "floor", "ceil") and lowering.flushes_in_libdevice:
        return flushing(function)
    if name == "frem":
        return _float(_remainder_by_quotient)
    return _fast_divide if name == "approx_divf" else function


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_SAME_IN_NUMPY = (
    "abs fabs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 "
    "expm1 floor fmod hypot isfinite isinf isnan ldexp log log10 log1p log2 pow rint signbit sin "
    "sinh sqrt tan tanh trunc"
)
_SPECIAL = {"normcdf": "ndtr", "normcdfinv": "ndtri", "lgamma": "gammaln", "cyl_bessel_i0": "i0"}
_SPECIAL |= {name: name for name in ("erf", "erfc", "erfcx", "erfinv", "i0", "i1")}
_LIBDEVICE: dict[str, Function] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{name: _by_torch(getattr(torch.special, theirs)) for name, theirs in _SPECIAL.items()},
    **dict.fromkeys(("nearbyint", "llrint", "float2int_rn"), np.rint),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), _rsqrt),
    **dict.fromkeys(("fdiv_rn", "ddiv_rn"), np.divide),
    **dict.fromkeys(("fma", "fmaf_rn", "fma_rn"), _fma),
    **dict.fromkeys(("powi", "pown"), np.power),
    "fdivide": _fast_divide,
    "fadd_rn": np.add,
    "fsub_rn": np.subtract,
    "fmul_rn": np.multiply,
    "fsqrt_rn": np.sqrt,
    "frcp_rn": np.reciprocal,
    "float2int_rz": np.trunc,
    "float2int_rd": np.floor,
    "float2int_ru": np.ceil,
    "finite": np.isfinite,
    "iabs": np.abs,
    "scalbn": np.ldexp,
    "exp10": lambda x: 10**x,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "saturate": lambda x: np.clip(np.nan_to_num(x), 0, 1),
    "popc": lambda x: np.bitwise_count(unsigned(x)),
}


# In NVIDIA's library these are one instruction each, and it flushes.
_FLUSHING = re.compile(
    r"__nv_((exp2|sqrt|rsqrt|floor|ceil|fabs|fma|saturate|fast_exp|fast_fdivide)f"
    r"|(f(add|sub|mul|div|sqrt|rcp|maf)|float2int)_r[nzdu])"
)


def libdevice(symbol: str, kind: np.dtype[Any], lowering: Lowering) -> Function | None:
    """The function behind a CUDA or ROCm symbol such as `__nv_tanhf`, whose result is a `kind`.

    If that is an integer, a float result is left for the caller to convert.
    """
    name = re.sub(r"^__(nv|ocml|triton_hip)_(fast_)?|_f(16|32|64)$", "", symbol)
    function = _LIBDEVICE.get(name) or (_LIBDEVICE.get(name[:-1]) if name[-1] in "fd" else None)
    if function is None:
        return None

    def compute(*data: Array) -> Array:
        exact = function(*(d.astype(np.float64) if is_float(d.dtype) else d for d in data))
        is_left_as_float = is_float(exact.dtype) and not is_float(kind)
        return exact.astype(data[0].dtype if is_left_as_float else kind)

    flushes = lowering.flushes_in_libdevice and _FLUSHING.fullmatch(symbol)
    return flushing(compute) if flushes or symbol == "__triton_hip_fast_expf" else compute
