"""The clocks. Each is bound as a default argument, where no patch to a module can reach it."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from workbench.devices.device import Device

Call = Callable[[], object]
_MOST_WAITING = 0.15  # Of a sample's time.


def now(_clock: Callable[[], float] = time.perf_counter) -> float:
    return _clock()


def wall_time(
    call: Call,
    device: Device,
    count: int = 1,
    _clock: Callable[[], float] = time.perf_counter,
    _synchronize: Callable[[torch.device], None] = torch.accelerator.synchronize,
) -> float:
    calls, is_asynchronous = itertools.repeat(None, count), device.torch_device.type != "cpu"
    if is_asynchronous:
        _synchronize(device.torch_device)
    start = _clock()
    for _ in calls:
        call()
    if is_asynchronous:
        _synchronize(device.torch_device)
    return (_clock() - start) / count


def device_time(call: Call, before: Call, _event: Any = torch.Event) -> float:
    """On a GPU. `before` keeps it busy while the host gets ahead of it."""
    start, end = (_event("cuda", enable_timing=True) for _ in range(2))
    before()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _seconds_waited() -> float:
    """How long this process's threads have been ready to run, with no core free. Linux only."""
    nanoseconds = 0
    with contextlib.suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with (
                contextlib.suppress(OSError),
                open(f"/proc/self/task/{thread}/schedstat", "rb") as file,
            ):
                nanoseconds += int(file.read().split()[1])
    return nanoseconds / 1e9


class Contention:
    """On a busy machine every sample can be slow alike, which their spread does not show."""

    def __init__(self) -> None:
        self._waited, self._start = _seconds_waited(), now()

    def has_disturbed(self) -> bool:
        seconds = now() - self._start
        return _seconds_waited() - self._waited > _MOST_WAITING * seconds
