"""A job's line to its owner, inside the worker."""

import io
import os
import select
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any

from workbench.workers import protocol, scratch, serialization
from workbench.workers.activity import Activity, ActivityFile

FLUSH_SECONDS = 0.05
_SPIN_SECONDS = 0.002


def soon(incoming: "select.poll", seconds: float, spins: bool = True) -> list[int]:
    """The descriptors that become ready. It spins first: waking takes longer than most calls."""
    deadline = monotonic() + spins * _SPIN_SECONDS
    while not (ready := incoming.poll(0)) and monotonic() < deadline:
        os.sched_yield()
    return [descriptor for descriptor, _ in ready or incoming.poll(1000 * seconds)]


class Channel:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._activity = ActivityFile(scratch.folder())
        self._incoming = select.poll()
        self._incoming.register(connection, select.POLLIN)
        self._events: list[Any] = []
        self._last_alive = self._last_flush = 0.0
        self.needs_restart = False  # The device or the process can no longer be trusted.

    def send(self, tag: str, payload: Any = None) -> None:
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            if not stream.closed:
                stream.flush()
        self.flush()
        serialization.send(self.connection, (tag, payload))

    def flush(self) -> None:
        if self._events:
            events, self._events, self._last_flush = self._events, [], monotonic()
            serialization.send(self.connection, (protocol.EVENTS, events))

    def receive(self) -> tuple[str, Any]:
        tag, payload = serialization.receive(self.connection)
        if tag == protocol.CANCEL:
            raise protocol.Cancelled
        return tag, payload

    def has_a_message(self, spins: bool = False) -> bool:
        return bool(soon(self._incoming, 0) if spins else self._incoming.poll(0))

    def stop_if_cancelled(self) -> None:
        if self.has_a_message():
            self.receive()

    def begin(self, description: str, case: Any = None, is_candidate: bool = False) -> None:
        """Restart the clock for a new step. A cancelled job stops here."""
        self.stop_if_cancelled()
        self._step = Activity(description, case, is_candidate)
        self._activity.write(self._step)

    def wait_for(self, ranks: list[tuple[str, int | None]]) -> None:
        """Restart the clock for this step. If it runs out, these ranks are the ones that hung."""
        self._activity.write(replace(self._step, ranks=ranks))

    def emit(self, event: Any, may_wait: bool = False) -> None:
        """Events that `may_wait` go several at a time, and are lost if this process crashes."""
        self._events.append(event)
        if not may_wait or monotonic() - self._last_flush > FLUSH_SECONDS:
            self.flush()

    def still_working(self) -> None:
        """An emulator is slow but getting on, which is not a hang."""
        if monotonic() - self._last_alive > 0.2:
            self._last_alive = monotonic()
            self.send(protocol.ALIVE)

    def read_line(self) -> str:
        self.send(protocol.READ_LINE)
        return self.receive()[1]


class ParentInput(io.TextIOBase):
    """Standard input that asks the parent, so that a debugger works from a notebook."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return self._channel.read_line()
