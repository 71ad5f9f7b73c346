"""What this CPU offers to our kernels, and to torch's."""

import platform
from functools import cache

import numba
import torch
from numba.core.codegen import get_host_cpu_features

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
ANY_ROWS = 2**62


@cache
def has_feature(name: str) -> bool:
    """Whether the code that Numba compiles may use this x86 extension."""
    features = numba.config.CPU_FEATURES
    return f"+{name}" in (get_host_cpu_features() if features is None else features).split(",")


def converts_float16() -> bool:
    """Without F16C, x86 code would call a helper that is not there, and abort the process."""
    return not IS_X86 or has_feature("f16c")


def has_matrix_kernels(dtype: torch.dtype) -> bool:
    """If not, torch multiplies matrices of this dtype one dot product at a time."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return name is None or (
        torch.backends.mkldnn.is_available()
        and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )
