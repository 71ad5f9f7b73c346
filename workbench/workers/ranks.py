"""One `Remote` for each rank of a collective. They make every call together."""

import math
import random
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any, Concatenate, Generic

import torch

from workbench.core.errors import CouldNotRun, Declined, KernelFault, UsageError
from workbench.devices.device import Device
from workbench.workers.channel import Channel
from workbench.workers.remote import Parameters, Remote, Result, Served

_GRACE_SECONDS = 0.3  # For the rank that caused an error to be heard, after one that suffered it.
_WATCH_SECONDS = 0.1
_RUNNING_SECONDS, _STOPPED_SECONDS = 0.0002, 0.001


class Ranks(Generic[Served]):
    """An error may leave them out of step, so it closes them, unless all declined the call."""

    def __init__(
        self, kind: Callable[[Device, Channel], Served], size: int, device: Device, channel: Channel
    ) -> None:
        target = device.target
        if target.is_fake or device.kind not in ("cpu", "cuda") or ":" in target.name:
            raise UsageError(f"ranks need the target 'cpu', 'cuda' or 'rocm', not {target.name!r}")
        if device.kind == "cuda" and (count := torch.cuda.device_count()) < size:
            raise UsageError(f"{size} ranks need a GPU each, and this machine has {count}")
        self._channel = channel
        self.remotes = [
            Remote(kind, replace(target, name=f"{target.name}:{at}"), channel, name=f"rank {at}")
            for at in range(size)
        ]

    def call(
        self,
        method: Callable[Concatenate[Served, Parameters], Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> list[Result]:
        return self.gather([remote.start(method, *args, **kwargs) for remote in self.remotes])

    def gather(
        self, results: Sequence[Callable[[], Result]], stopped: int | None = None
    ) -> list[Result]:
        """Of the call that each has started. Meanwhile one rank may be `stopped` at random."""
        errors: list[BaseException] = []
        deadline, busy = math.inf, dict[Any, Remote[Served]]()
        while time.monotonic() < deadline:
            before, busy = busy, {r.fork.connection: r for r in self.remotes if r.is_busy}
            if not busy:
                break
            if busy != before:
                self._channel.wait_for([(r.name, r.fork.pid()) for r in busy.values()])
            self._channel.stop_if_cancelled()
            is_stopping = stopped is not None and self._stop_for_a_moment(self.remotes[stopped])
            for remote in map(busy.__getitem__, wait(busy, 0 if is_stopping else _WATCH_SECONDS)):
                try:
                    remote.receive()
                except (KernelFault, Declined, CouldNotRun, UsageError) as error:
                    if isinstance(error, KernelFault):
                        error = KernelFault(error.kind, f"on {remote.name}, {error}")
                    errors.append(error)
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if not errors:
            return [result() for result in results]
        faults = [error for error in errors if not isinstance(error, Declined)]
        if faults or len(errors) < len(self.remotes):
            self.close()
        raise (faults or errors)[0]

    @staticmethod
    def _stop_for_a_moment(remote: Remote[Served]) -> bool:
        if remote.is_busy:
            time.sleep(random.uniform(0, _RUNNING_SECONDS))
            remote.fork.signal(signal.SIGSTOP)
            time.sleep(_STOPPED_SECONDS)
            remote.fork.signal(signal.SIGCONT)
        return remote.is_busy

    def close(self) -> None:
        while self.remotes:
            self.remotes.pop().close()
