"""A swapped kernel shares the model's process. Its torch settings hold for its own calls alone."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.utils._device


class _Settings(NamedTuple):
    dtype: torch.dtype
    device: Any
    threads: int
    gpu_products: str
    cpu_products: str


def _current() -> _Settings:
    return _Settings(
        torch.get_default_dtype(),
        torch.utils._device.CURRENT_DEVICE,
        torch.get_num_threads(),
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_fp32_precision_getter("mkldnn", "matmul"),
    )


def _swap(wanted: _Settings) -> _Settings:
    if (found := _current()) != wanted:
        torch.set_default_dtype(wanted.dtype)
        torch.set_default_device(wanted.device)
        torch.set_num_threads(wanted.threads)
        # torch keeps this one twice, and refuses to multiply if the two disagree.
        torch.set_float32_matmul_precision("high" if wanted.gpu_products == "tf32" else "highest")
        torch._C._set_fp32_precision_setter("cuda", "matmul", wanted.gpu_products)
        torch._C._set_fp32_precision_setter("mkldnn", "matmul", wanted.cpu_products)
    return found


class OwnSettings:
    def __init__(self) -> None:
        self._theirs = _current()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        ours = _swap(self._theirs)
        try:
            yield
        finally:
            self._theirs = _swap(ours)
