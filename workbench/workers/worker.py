"""A worker: runs its owner's jobs, one at a time, on one target."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from workbench.candidates import loader
from workbench.core.targets import Target
from workbench.devices.device import Device
from workbench.devices.factory import open_device
from workbench.workers import preload, protocol, remote
from workbench.workers.channel import Channel
from workbench.workers.environment import Caller
from workbench.workers.job import WarmUp


class _Worker:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._device: Device | None = None
        self._warm_up: Iterator[None] | None = None

    def prepare(self, target: Target, warm_up: WarmUp, keeps_a_spare: bool) -> None:
        """While it waits for a job. One that cannot open its device will say so to the job."""
        with contextlib.suppress(Exception):
            self._warm_up = self._warm_up or warm_up()
            self._device = self._device or open_device(target, self._channel.still_working)
            if keeps_a_spare:
                remote.keep_a_spare(self._device, warm_up)
            for _ in self._warm_up:
                if self._channel.has_a_message():
                    break

    def run(self, job: Callable[..., Any], target: Target, request: Any, caller: Caller) -> Any:
        self._warm_up = iter(())  # Which frees what it holds.
        caller.imitate()
        self._device = self._device or open_device(target, self._channel.still_working)
        try:
            return job(request, self._device, self._channel)
        finally:
            remote.end_job()
            preload.request(target.is_fake)


def serve(descriptor: int) -> NoReturn:
    channel = Channel(Connection(descriptor))
    worker = _Worker(channel)
    while True:
        try:
            tag, payload = channel.receive()
        except protocol.Cancelled:  # It came as the job ended.
            continue
        except (EOFError, ConnectionError):
            os._exit(0)
        if tag == protocol.PREPARE:
            worker.prepare(*payload)
        elif tag == protocol.JOB:
            channel.needs_restart = False
            outcome = remote.outcome_of(partial(worker.run, *payload), channel)
            # Whatever a user's code may have changed goes with the process.
            if channel.needs_restart or loader.has_loaded():
                channel.send(protocol.NEEDS_RESTART)
            with contextlib.suppress(ConnectionError):
                channel.send(*outcome)
