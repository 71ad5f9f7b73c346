"""Times several calls side by side, in interleaved rounds."""

import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial

import torch

from workbench.devices.capture import captured
from workbench.devices.device import Device
from workbench.timing.report import Timing

Call = Callable[[], object]
Sampler = Callable[[], float]
_SAMPLE_SECONDS, _CELL_SECONDS = 0.002, 0.3
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 41
_SLOW_SECONDS = 0.02
_GRAPH_BELOW_SECONDS = 200e-6
_CALLS_IN_A_GRAPH = 8
_SHORTEST_SECONDS = 0.1e-6  # That events resolve.


def wall_time(call: Call, device: Device, count: int = 1) -> float:
    device.synchronize()
    start = time.perf_counter()
    for _ in itertools.repeat(None, count):
        call()
    device.synchronize()
    return (time.perf_counter() - start) / count


def _by_clock(call: Call, device: Device, estimate: float) -> Sampler:
    count = max(1, int(_SAMPLE_SECONDS / estimate))

    def sample() -> float:
        if estimate < 10 * _SAMPLE_SECONDS:
            call()  # So that none is timed on the caches, or the sleeping threads, another left.
        return wall_time(call, device, count)

    return sample


@cache
def _flush(place: torch.device) -> Call:
    """Fills the caches by reading. After writes, the next call would pay for writing them back."""
    size = 4 * torch.cuda.get_device_properties(place).L2_cache_size
    size = max(size, 2**29) if torch.version.hip else size  # AMD has a larger cache behind its L2.
    scratch = torch.ones(size // 2**15, 2**13, device=place)
    return partial(torch.sum, scratch, 1, out=scratch.new_empty(len(scratch)))


def _device_time(call: Call, before: Call) -> float:
    """`before` keeps the device busy while the host gets ahead of it."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _in_graphs(calls: Mapping[str, Call], flush: Call) -> dict[str, Sampler]:
    """What a call adds to a chain of kernels. Events around one call would add microseconds."""

    def chain(*steps: Call) -> Sampler:
        def run() -> None:
            for step in (*steps * _CALLS_IN_A_GRAPH, flush):
                step()

        replay = captured(run)[0].replay
        replay()  # The first one uploads the graph.
        return partial(_device_time, replay, flush)

    def added(whole: Sampler, rest: Sampler) -> float:
        return max((whole() - rest()) / _CALLS_IN_A_GRAPH, _SHORTEST_SECONDS)

    flushes = chain(flush)
    return {name: partial(added, chain(flush, call), flushes) for name, call in calls.items()}


def _after_a_matmul(call: Call, device: Device, matmul: Call) -> Sampler:
    """One call at a time, on the caches and threads that a model's product leaves."""

    def once() -> float:
        matmul()
        return wall_time(call, device)

    return lambda: statistics.fmean(once() for _ in range(3))


def _samplers(
    calls: Mapping[str, Call], estimates: Mapping[str, float], device: Device, matmul: Call | None
) -> dict[str, Sampler]:
    if matmul:
        return {name: _after_a_matmul(call, device, matmul) for name, call in calls.items()}
    if device.place.type != "cuda":
        return {name: _by_clock(call, device, estimates[name]) for name, call in calls.items()}
    flush = _flush(device.place)
    if min(estimates.values()) < _GRAPH_BELOW_SECONDS:
        # If one cannot be captured, none is: all pay for their launches.
        with contextlib.suppress(RuntimeError):
            return _in_graphs(calls, flush)
    return {name: partial(_device_time, call, flush) for name, call in calls.items()}


def side_by_side(
    calls: Mapping[str, Call],
    device: Device,
    each_round: Callable[[], None],
    between_matmuls: bool = False,
) -> dict[str, Timing]:
    estimates = {n: min(wall_time(call, device) for _ in range(2)) for n, call in calls.items()}
    matmul = None
    if between_matmuls:
        matmul = partial(torch.mm, *(torch.ones(n, 1024, device=device.place) for n in (16, 1024)))
    samplers = list(_samplers(calls, estimates, device, matmul).items())
    # One that is slow, and far behind three others, needs no more rounds to show it.
    far_behind = max(_SLOW_SECONDS, 3 * sorted(estimates.values())[:3][-1])
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.monotonic() + _CELL_SECONDS
    gc.disable()
    try:
        for turn in range(_MOST_ROUNDS):
            each_round()
            first = turn % len(samplers)
            for name, sample in samplers[first:] + samplers[:first]:
                if turn < 3 or estimates[name] < far_behind:
                    samples[name].append(sample())
            if turn + 1 >= _FEWEST_ROUNDS and time.monotonic() > deadline:
                break
    finally:
        gc.enable()
    return {name: Timing(name, tuple(times)) for name, times in samples.items()}


_best_rates: dict[torch.dtype, float] = {}


def peak_flops(dtype: torch.dtype, device: Device) -> float:
    """The best rate of a matrix product seen so far: a busy moment must not lower the roof."""
    size = 4096 if device.place.type == "cuda" else 384
    for each in {dtype, torch.float32}:  # A CPU with no half-float unit can still work in float32.
        if each == torch.float32 or each not in _best_rates:
            square = torch.randn(size, size, device=device.place).to(each)
            fastest = min(wall_time(partial(torch.mm, square, square), device) for _ in range(6))
            _best_rates[each] = max(_best_rates.get(each, 0), 2 * size**3 / fastest)
    return max(_best_rates[dtype], _best_rates[torch.float32])
