"""vLLM's C++ kernels, loaded from its library without importing the package."""

import os
import weakref
from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, empty_like


def _library_names() -> list[str]:
    """As vLLM itself chooses: a CPU build has one for each instruction set."""
    if torch.cuda.is_available():
        return ["_C", "_C_stable_libtorch"]
    if torch.cpu._is_avx512_supported():
        return ["_C" if torch.cpu._is_avx512_bf16_supported() else "_C_AVX512"]
    return ["_C_AVX2" if torch.cpu._is_avx2_supported() else "_C"]


@cache
def _kernels() -> Any:
    spec = find_spec("vllm")
    folder = os.environ.get("WORKBENCH_VLLM") or (spec and spec.origin and Path(spec.origin).parent)
    if not folder:
        raise LookupError("not installed")
    found = [path for name in _library_names() for path in Path(folder).glob(f"{name}.*so")]
    if not found:
        raise LookupError(f"no library for this machine in {folder}")
    for path in found:
        torch.ops.load_library(str(path))
    return torch.ops._C


def peer(op: str, arguments: Mapping[str, Any]) -> Callable[..., Any] | None:
    """With our op's contract. Raises if vLLM has this kernel, but it cannot be loaded."""
    if op == "linear" and arguments["weight"].is_cpu:  # On a GPU, vLLM calls torch's.
        return _linear(arguments["weight"])
    if op not in _ADAPTERS:
        return None
    return _ADAPTERS[op](getattr(_kernels(), "gelu_quick" if op == "quick_gelu" else op).default)


def _linear(weight: Tensor) -> Callable[..., Any]:
    """oneDNN's product, on a weight that it has repacked ahead, as a vLLM layer does at loading."""
    kernels, outputs = _kernels(), len(weight)
    handler = kernels.create_onednn_mm_handler(weight.t(), 32)
    product, held = kernels.onednn_mm.default, torch.tensor(handler)

    def call(x: Tensor, _: Tensor, bias: Tensor | None = None) -> Tensor:
        product(out := x.new_empty(*x.shape[:-1], outputs), x.reshape(-1, x.shape[-1]), bias, held)
        return out

    weakref.finalize(call, kernels.release_dnnl_matmul_handler, handler)
    return call


def _same_shape(kernel: Any) -> Callable[..., Any]:
    def call(x: Tensor, *rest: Any) -> Tensor:
        kernel(out := empty_like(x), x, *rest)
        return out

    return call


def _gated(kernel: Any) -> Callable[..., Any]:
    def call(x: Tensor) -> Tensor:
        kernel(out := x.new_empty(*x.shape[:-1], x.shape[-1] // 2), x)
        return out

    return call


# These two work in place, so to leave their inputs alone, as an op must, they need copies.


def _fused_add(kernel: Any) -> Callable[..., Any]:
    def call(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        kernel(x := x.clone(), residual := residual.clone(), weight, eps)
        return x, residual

    return call


def _rotary(kernel: Any) -> Callable[..., Any]:
    def call(positions: Tensor, query: Tensor, key: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        query, key = query.clone(), key.clone()
        kernel(positions, query.flatten(1), key.flatten(1), query.shape[2], *rest)
        return query, key

    return call


_ADAPTERS = {
    **dict.fromkeys(("rms_norm", "gelu_new", "gelu_fast", "quick_gelu"), _same_shape),
    **dict.fromkeys(("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"), _gated),
    "fused_add_rms_norm": _fused_add,
    "rotary_embedding": _rotary,
}
