"""How one sample of a call's time is taken, on a CPU and on a GPU."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Literal

import torch

from workbench.devices.cuda_graph import captured
from workbench.devices.device import Device
from workbench.jobs.bench.clock import Call, device_time, wall_time

Sampler = Callable[[], float]
Method = Literal["plain", "graph", "between matmuls", "in step"]
_SAMPLE_SECONDS = 0.002
_RANKS_SAMPLE_SECONDS = 0.008  # Ranks leave a barrier a scheduler's tick apart.
_CALLS_IN_A_GRAPH = 8
_SHORTEST_SECONDS = 0.1e-6  # That events resolve.


def _by_clock(call: Call, device: Device, estimate: float) -> Sampler:
    count = max(1, int(_SAMPLE_SECONDS / estimate))

    def sample() -> float:
        if estimate < 10 * _SAMPLE_SECONDS:
            # So that none is timed on the caches, or the sleeping threads, that another left.
            wall_time(call, device, max(1, count // 4))
        return wall_time(call, device, count)

    return sample


def _in_step(call: Call, device: Device, estimate: float) -> Sampler:
    """For a collective. Every rank has the same estimate, and so makes as many calls."""

    def sample() -> float:
        call()  # It brings the ranks into step.
        return wall_time(call, device, max(2, int(_RANKS_SAMPLE_SECONDS / estimate)))

    return sample


@cache
def _flush(torch_device: torch.device) -> Call:
    """Fills the caches by reading. After writes, the next call would pay for writing them back."""
    size = 4 * torch.cuda.get_device_properties(torch_device).L2_cache_size
    size = max(size, 2**29) if torch.version.hip else size  # AMD has a larger cache behind its L2.
    scratch = torch.ones(size // 2**15, 2**13, device=torch_device)
    return partial(torch.sum, scratch, 1, out=scratch.new_empty(len(scratch)))


def _in_a_graph(call: Call, flush: Call) -> Sampler:
    """What a call adds to a chain of kernels. Events around one call would add microseconds."""

    def chain(*steps: Call) -> Sampler:
        def run() -> None:
            for step in (*steps * _CALLS_IN_A_GRAPH, flush):
                step()

        replay = captured(run)[0].replay
        replay()  # The first one uploads the graph.
        return partial(device_time, replay, flush)

    whole, flushes = chain(flush, call), chain(flush)
    return lambda: max((whole() - flushes()) / _CALLS_IN_A_GRAPH, _SHORTEST_SECONDS)


def _after_a_matmul(call: Call, device: Device) -> Sampler:
    """One call at a time, on the caches and threads that a model's product leaves."""
    matmul = partial(
        torch.mm, *(torch.ones(n, 1024, device=device.torch_device) for n in (16, 1024))
    )

    def once() -> float:
        matmul()
        return wall_time(call, device)

    def sample() -> float:
        once()  # Its process has just been woken.
        return sum(once() for _ in range(3)) / 3

    return sample


def sampler(call: Call, device: Device, estimate: float, method: Method) -> Sampler | None:
    """None if the method is a graph, and the call cannot be captured."""
    if method == "in step":
        return _in_step(call, device, estimate)
    if method == "between matmuls":
        return _after_a_matmul(call, device)
    if device.torch_device.type != "cuda":
        return _by_clock(call, device, estimate)
    if method == "plain":
        return partial(device_time, call, _flush(device.torch_device))
    with contextlib.suppress(RuntimeError):
        return _in_a_graph(call, _flush(device.torch_device))
    return None


_best_rates: dict[torch.dtype, float] = {}


def peak_flops(dtype: torch.dtype, device: Device) -> float:
    """The best rate of a matrix product seen so far: a busy moment must not lower the roof."""
    size = 4096 if device.torch_device.type == "cuda" else 384
    for each in {dtype, torch.float32}:  # A CPU with no half-float unit can still work in float32.
        if each == torch.float32 or each not in _best_rates:
            square = torch.randn(size, size, device=device.torch_device).to(each)
            fastest = min(wall_time(partial(torch.mm, square, square), device) for _ in range(6))
            _best_rates[each] = max(_best_rates.get(each, 0), 2 * size**3 / fastest)
    return max(_best_rates[dtype], _best_rates[torch.float32])
