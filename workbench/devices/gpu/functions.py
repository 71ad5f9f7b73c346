"""Elementwise arithmetic as the device does it: on floats, on wrapping integers, in libdevice."""

import re
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from workbench.devices.gpu.values import Array, unsigned, widened

Function = Callable[..., Array]


def _float(function: Function) -> Function:
    """A half float is computed in float32, and rounded once."""
    return lambda *data: function(*map(widened, data)).astype(data[0].dtype, copy=False)


def _compare(function: Function) -> Function:
    return lambda *data: function(*map(widened, data))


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
    return a.astype(np.float64) * b + c


def _high_product(a: Array, b: Array) -> Array:
    wide = np.uint64 if a.itemsize < 8 else object
    return ((a.astype(wide) * b.astype(wide)) >> 8 * a.itemsize).astype(a.dtype)


def _rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(x)


_ORDERS = {"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal}
_ON_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos")},
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "fabs")},
    **dict.fromkeys(("fdiv", "precise_divf", "approx_divf"), np.divide),
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "frem": np.fmod,
    "fneg": np.negative,
    "fma": _fma,
    "rsqrt": _rsqrt,
    "precise_sqrt": np.sqrt,
    "erf": _by_torch(torch.erf),
    "maximumf": np.maximum,
    "minimumf": np.minimum,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
}

# By the name of Triton's builder method, without its "create_".
ELEMENTWISE: dict[str, Function] = {
    **{name: _float(function) for name, function in _ON_FLOATS.items()},
    **{f"fcmpO{name}": _compare(order) for name, order in _ORDERS.items()},
    **{f"icmpS{name}": order for name, order in _ORDERS.items()},
    **{f"icmpU{n}": lambda a, b, f=f: f(unsigned(a), unsigned(b)) for n, f in _ORDERS.items()},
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


def to_float(data: Array, kind: np.dtype[Any], toward_zero: bool = False) -> Array:
    data = widened(data)
    if kind.itemsize == 1:  # Conversions to 8 bits saturate.
        most = float(ml_dtypes.finfo(kind).max)
        data = np.clip(data, -most, most)
    rounded = data.astype(kind)
    if not toward_zero:
        return rounded
    return (unsigned(rounded) - (np.abs(widened(rounded)) > np.abs(data))).view(kind)


def to_integer(data: Array, kind: np.dtype[Any], is_signed: bool) -> Array:
    """Toward zero and saturating, with zero for NaN."""
    target = kind if is_signed else np.dtype(f"u{kind.itemsize}")
    low, high = np.iinfo(target).min, np.nextafter(np.iinfo(target).max + 1.0, 0)
    return np.clip(np.nan_to_num(data.astype(np.float64)), low, high).astype(target).view(kind)


def keeping_bits(data: Array, count: int) -> Array:
    """Float32 with only the first `count` bits of its mantissa."""
    return (data.view(np.int32) & -(1 << 23 - count)).view(np.float32)


def _round_half_away(x: Array) -> Array:
    return np.copysign(np.floor(np.abs(x) + 0.5), x)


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
    **dict.fromkeys(("fdivide", "fdiv_rn", "ddiv_rn"), np.divide),
    **dict.fromkeys(("fma", "fmaf_rn", "fma_rn"), _fma),
    **dict.fromkeys(("powi", "pown"), np.power),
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


def libdevice(symbol: str) -> Function | None:
    """The function behind a CUDA or ROCm symbol such as `__nv_tanhf`, to be given float64."""
    name = re.sub(r"^__(nv|ocml|triton_hip)_(fast_)?|_f(16|32|64)$", "", symbol)
    return _LIBDEVICE.get(name) or (_LIBDEVICE.get(name[:-1]) if name[-1] in "fd" else None)
