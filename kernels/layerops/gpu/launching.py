"""Launches kernels at little cost to the host, which is what limits a decode step."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq
from triton.runtime import driver

from layerops.gpu.cache import checked_cache
from layerops.logs import building

_CACHE_SIZE = 4096
_launchers: dict[tuple[Any, ...], Callable[..., None]] = {}


class Chip(NamedTuple):
    processors: int
    has_deep_pipelines: bool  # Shared memory for three or four blocks in flight.
    has_pdl: bool


@cache
def chip(device: int) -> Chip:
    with building(), checked_cache():  # Triton builds its driver on first use.
        found = driver.active.utils.get_device_properties(device)
    overlaps = not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)
    return Chip(found["multiprocessor_count"], found["max_shared_mem"] > 2**17, overlaps)


@cache
def has_tensor_cores(device: int, itemsize: int) -> bool:
    """That `tl.dot` uses for exact products: none for float32, and none before NVIDIA's Ampere."""
    return itemsize == 2 and bool(
        torch.version.hip or torch.cuda.get_device_capability(device) >= (8, 0)
    )


@triton.jit
def pdl_launch_dependents() -> None:
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def pdl_wait() -> None:
    if cuda_capability_geq(9):
        gdc_wait()


def launch(
    kernel: Any,
    grid: tuple[int, int, int],
    tensors: tuple[Any, ...],
    numbers: tuple[Any, ...],
    warps: int,
    stages: int = 1,
    pdl: bool = False,
) -> None:
    """`kernel[grid](*tensors, *numbers)` on the first tensor's device. A tensor may be None.

    Triton takes longer to find the compiled variant than to launch it, so that is remembered.
    A kernel that `pdl` must begin with `pdl_wait`.
    """
    first: Tensor = tensors[0]
    device = first.get_device()
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, tensors, numbers, warps, stages, pdl)
    key = None
    # On ROCm a variant also depends on the size of each storage. Dynamo needs the plain launch.
    if not (torch.version.hip or torch.compiler.is_dynamo_compiling()):
        kinds = [None if each is None else (each.dtype, each.data_ptr() % 16) for each in tensors]
        key = (kernel.fn, device, grid, numbers, warps, stages, pdl, *kinds)
        if run := _launchers.get(key):
            return run(*tensors, *numbers, stream=driver.active.get_current_stream(device))
    options = {"num_warps": warps, "num_stages": stages}
    if pdl and chip(device).has_pdl:
        options["launch_pdl"] = True
    if not torch.compiler.is_dynamo_compiling():
        with building(), checked_cache():
            compiled = kernel.run(*tensors, *numbers, grid=grid, warmup=True, **options)
            run = compiled and compiled[grid]  # This loads it, if the chip has room.
        if run:  # Triton's interpreter compiles nothing.
            if key:
                if len(_launchers) >= _CACHE_SIZE:
                    forget_launches()
                _launchers[key] = run
            return run(*tensors, *numbers, stream=driver.active.get_current_stream(device))
    kernel[grid](*tensors, *numbers, **options)


def forget_launches() -> None:
    _launchers.clear()
