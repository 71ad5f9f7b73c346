"""Where one operation of Triton's becomes different instructions, which of them a kernel got.

The choice depends on the chip, the block sizes and Triton's version, so it is read from the
kernel's own assembly.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Lowering:
    is_amd: bool
    flushes_in_libdevice: bool  # NVIDIA's treats subnormal float32 as zero, unless told not to.
    clamps_by_magnitude: bool
    saturates_float16: bool  # AMD's mode for fp8 conversions, which holds for the whole kernel.
    rounds_e5m2_by_adding: bool
    multiplies_in_tf32: bool
    multiplies_in_fp8: bool  # By Hopper's wgmma. Otherwise NVIDIA's chips widen to float16 first.
    saturates_integer_products: bool

    @classmethod
    def of(cls, is_amd: bool, options: object, assembly: str = "") -> "Lowering":
        def has(instruction: str) -> bool:
            return bool(re.search(instruction, assembly))

        return cls(
            is_amd,
            flushes_in_libdevice=getattr(options, "enable_reflect_ftz", not is_amd),
            clamps_by_magnitude=has(r"\.xorsign\.abs\."),
            saturates_float16=has(r"hwreg\(HW_REG_(WAVE_)?MODE, 23, 1\), 1"),
            rounds_e5m2_by_adding=has(r"add\.u32 a0, a0, 0x00800080"),
            multiplies_in_tf32=has(r"\.tf32\.tf32|v_mfma_\w+xf32"),
            multiplies_in_fp8=has(r"wgmma\.mma_async\S+\.e[45]m[32]"),
            saturates_integer_products=has(r"\.satfinite\.s32\.s8"),
        )
