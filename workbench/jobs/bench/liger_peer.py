"""Liger-Kernel's Triton kernels, with our ops' signatures."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

# Liger's module and autograd function, and the arguments that it takes for ours.
_KERNELS: dict[str, tuple[str, str, Callable[..., tuple[Any, ...]]]] = {
    "rms_norm": ("rms_norm", "LigerRMSNormFunction", lambda *args: args),
    "gemma_rms_norm": ("rms_norm", "LigerRMSNormFunction", lambda *args: (*args, 1.0, "gemma")),
    "fused_add_rms_norm": (
        "fused_add_rms_norm",
        "LigerFusedAddRMSNormFunction",
        lambda *args: args,
    ),
    "layer_norm": ("layer_norm", "LigerLayerNormFunction", lambda *args: args),
    "silu_and_mul": ("swiglu", "LigerSiLUMulFunction", lambda x: x.chunk(2, -1)),
    "gelu_tanh_and_mul": ("geglu", "LigerGELUMulFunction", lambda x: x.chunk(2, -1)),
}


def peer(op: str) -> Callable[..., Any] | None:
    if op not in _KERNELS:
        return None
    if not find_spec("liger_kernel"):
        raise LookupError("not installed")
    module, name, arguments = _KERNELS[op]
    apply = getattr(import_module(f"liger_kernel.ops.{module}"), name).apply
    return lambda *args: apply(*arguments(*args))
