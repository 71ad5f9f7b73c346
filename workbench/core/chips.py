"""The GPUs that can be faked, with their published limits and peak rates."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Chip:
    name: str
    family: str
    product: str
    capability: tuple[int, int]
    warp_size: int
    multiprocessors: int
    shared_bytes: int  # The most that one program may use.
    memory_gib: int
    bytes_per_second: float
    float32_flops: float
    half_flops: float  # Dense, on the matrix units.
    grid: tuple[int, int, int] = (2**31 - 1, 65_535, 65_535)  # The most programs along each axis.


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("sm_90", "cuda", "H100 SXM", (9, 0), 32, 132, 227 * 1024, 80, 3.35e12, 67e12, 989e12),
        Chip(
            "sm_80", "cuda", "A100 SXM", (8, 0), 32, 108, 163 * 1024, 80, 2.04e12, 19.5e12, 312e12
        ),
        Chip("gfx942", "rocm", "MI300X", (9, 4), 64, 304, 64 * 1024, 192, 5.3e12, 163e12, 1307e12),
    )
}


@dataclass(frozen=True)
class CompiledKernel:
    """One real compilation for a fake GPU's chip."""

    name: str
    variant: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    warps: int
    ir: dict[str, str] = field(repr=False)
