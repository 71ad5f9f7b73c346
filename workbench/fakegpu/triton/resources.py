"""Reads registers and spills out of a compiled kernel."""

import re
import subprocess
import tempfile
from functools import lru_cache

from triton import knobs


@lru_cache(maxsize=512)
def of_cubin(cubin: bytes) -> tuple[int, int]:
    """Registers, and bytes of local memory, for each thread."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return _number(r"REG:", usage), _number(r"STACK:", usage) + _number(r"LOCAL:", usage)


def of_amdgcn(assembly: str) -> tuple[int, int]:
    return _number(r"\.vgpr_count:", assembly), 4 * _number(r"\.vgpr_spill_count:", assembly)


def _number(label: str, text: str) -> int:
    return max(map(int, re.findall(rf"{label}\s*(\d+)", text)))
