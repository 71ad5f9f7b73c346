"""What this CPU offers to our kernels, and to torch's."""

import platform

import numba
import torch
from numba.core.codegen import get_host_cpu_features

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
ANY_ROWS = 2**62
# The x86 extensions that Numba's code may use. Asking LLVM takes a lock, so it is done at import,
# for which a fork waits.
_flags = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
FEATURES = {flag[1:] for flag in _flags.split(",") if flag.startswith("+")}
# Without F16C, x86 code would call a helper that is not there, and abort the process.
CONVERTS_FLOAT16 = not IS_X86 or "f16c" in FEATURES


def has_matrix_kernels(dtype: torch.dtype) -> bool:
    """If not, torch multiplies matrices of this dtype one dot product at a time."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return name is None or (
        torch.backends.mkldnn.is_available()
        and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )
