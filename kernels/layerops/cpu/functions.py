"""Transcendental functions on vectors, as accurate as the output's format can show.

The coefficients are minimax fits, by iteratively reweighted least squares.
"""

from typing import Any

from layerops.cpu.jit import inlined
from layerops.cpu.vectors import BFLOAT16, FLOAT16, FLOAT32, at_least, at_most, scaled_by_low_bits

# Adding it rounds to a whole number, which it leaves in the low bits with the exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127


@inlined
def exp2(format: int, power: Any) -> Any:
    """Within 1e-7 for float32, 3e-6 for float16 and 1e-4 for bfloat16. Subnormals are zero."""
    power = at_most(at_least(power, -127.0), 128.0)
    shifted = power + _ROUNDER
    f = power - (shifted - _ROUNDER)
    if format == BFLOAT16:
        slope = 0.693282956 + f * (0.242211312 + f * 0.0550090217)
    elif format == FLOAT16:
        slope = 0.693124188 + f * (0.240240986 + f * (0.055906468 + f * 0.00958286953))
    else:
        high = 0.0555073375 + f * (0.00967151667 + f * 0.00132647387)
        slope = 0.693146978 + f * (0.24022242 + f * high)
    return scaled_by_low_bits(1.0 + f * slope, shifted)


@inlined
def normal_tail(format: int, t: Any) -> Any:
    """The chance that a standard normal is over t, for t from 0 to 20, where it is zero."""
    if format == FLOAT32:
        high = -0.000295775537 + t * (-0.000117671564 + t * (2.44743476e-05 + t * -1.5556148e-06))
        slope = -1.15110869 + t * (
            -0.459171167 + t * (-0.052622427 + t * (0.00726009876 + t * high))
        )
    else:
        high = -0.0507990866 + t * (0.00648691063 + t * -0.000364250594)
        slope = -1.1508109 + t * (-0.460546431 + t * high)
    return exp2(format, t * slope - 1.0)
