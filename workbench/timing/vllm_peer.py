"""vLLM's C++ kernels, loaded from its library without importing the package."""

import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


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


def peer(op: str) -> Callable[..., Any] | None:
    """With our op's signature. Raises if vLLM has this kernel, but it cannot be loaded."""
    if op not in ("rms_norm", "quick_gelu", "gelu_new", "gelu_fast") and not op.endswith(
        "_and_mul"
    ):
        return None
    kernel = getattr(_kernels(), "gelu_quick" if op == "quick_gelu" else op).default
    empty_like = torch.empty_like

    def same_shape(x: Tensor, *rest: Any) -> Tensor:
        kernel(out := empty_like(x), x, *rest)
        return out

    def gated(x: Tensor) -> Tensor:
        kernel(out := x.new_empty((*x.shape[:-1], x.shape[-1] // 2)), x)
        return out

    return gated if op.endswith("_and_mul") else same_shape
