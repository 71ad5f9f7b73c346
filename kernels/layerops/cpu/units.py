"""What torch's own products can use on this CPU."""

import torch

ANY_ROWS = 2**62


def has_matrix_kernels(dtype: torch.dtype) -> bool:
    """If not, torch multiplies matrices of this dtype one dot product at a time."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return name is None or (
        torch.backends.mkldnn.is_available()
        and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )
