"""Records GPU work in a CUDA graph. Unlike `torch.cuda.graph`, a failure leaves torch usable."""

import contextlib
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def captured(call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """The graph, and the result that a replay fills in. Raises RuntimeError if there is none."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_begin(pool)
        try:
            result = call()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # The first error says why.
                _end(graph, pool)
            raise
        _end(graph, pool)
    return graph, result


def _end(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # torch's allocator and random generator both believe that the capture is still going on.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        (empty := torch.cuda.CUDAGraph()).capture_begin()
        empty.capture_end()
        raise
