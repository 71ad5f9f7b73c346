"""A job's ranks, as the worker sees them."""

import contextlib
import os
import random
import shutil
import signal
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from layerops.collectives import implementations
from workbench.candidates.capture import PRODUCTION
from workbench.candidates.snapshot import Snapshot
from workbench.core.case import Case
from workbench.core.errors import CouldNotRun, Declined, KernelFault, UsageError
from workbench.devices.device import Device
from workbench.jobs.collectives.rank import Setup
from workbench.jobs.collectives.rank_process import serve
from workbench.workers import exit_status, scratch
from workbench.workers.channel import Channel
from workbench.workers.environment import Caller
from workbench.workers.forks import Fork
from workbench.workers.protocol import ALIVE, CALL, DONE, JOB

_JOIN_SECONDS = 120.0
_GRACE_SECONDS = 0.3  # For the rank that caused an error to be heard, after one that suffered it.
_WATCH_SECONDS = 0.1
_RUNNING_SECONDS, _STOPPED_SECONDS = 0.0002, 0.001
Reply = tuple[str, Any]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _require_devices(device: Device, size: int) -> None:
    name = device.target.name
    if device.target.is_fake or device.kind not in ("cpu", "cuda") or ":" in name:
        raise UsageError(f"ranks need the target 'cpu', 'cuda' or 'rocm', not {name!r}")
    if device.kind == "cuda" and (count := torch.cuda.device_count()) < size:
        raise UsageError(f"{size} ranks need a GPU each, and this machine has {count}")


class Ranks:
    """Started when first asked, and again after any fault, which may have left them out of step."""

    def __init__(
        self, size: int, candidate: Snapshot, timeout: float, device: Device, channel: Channel
    ) -> None:
        _require_devices(device, size)
        if candidate.implementation and candidate.name != PRODUCTION:
            try:
                implementations.require(candidate.name)
            except ValueError as error:
                raise UsageError(str(error)) from None
        self.size, self._candidate, self._timeout = size, candidate, timeout
        self._device, self._channel = device, channel
        self._setups: list[Setup] = []
        self._processes: list[Fork] = []

    def describe(self) -> str:
        hardware = self._device.describe().removesuffix(f", {torch.get_num_threads()} threads")
        cores = f" on {_cores()} cores" if self._device.kind == "cpu" else ""
        return f"{hardware}, {self.size} ranks{cores}"

    def _start(self) -> None:
        self._channel.begin("starting the ranks")
        target, folder = self._device.target, Path(tempfile.mkdtemp(dir=scratch.folder()))
        for rank in range(self.size):
            self._setups.append(
                setup := Setup(rank, self.size, max(1, _cores() // self.size), folder)
            )
            self._processes.append(process := Fork())
            own = replace(target, name=f"{target.name}:{rank}")
            process.send((JOB, (serve, own, setup, Caller.here())))
        try:
            self._exchange("join", [()] * self.size, None, _JOIN_SECONDS)
            self._exchange("load", [(self._candidate,)] * self.size, None, self._timeout)
        except KernelFault as fault:
            raise CouldNotRun(f"the ranks did not start: {fault}") from None

    def stop(self) -> None:
        for process in self._processes:
            process.kill(waits=True)
        for setup in self._setups[:1]:
            shutil.rmtree(setup.folder, ignore_errors=True)
        self._setups, self._processes = [], []

    def ask(
        self, method: str, each: Sequence[tuple[Any, ...]], case: Case, stopped: int | None = None
    ) -> list[Any]:
        """Every rank's answer to `Rank.method(*each[rank])`. Raises KernelFault or Declined."""
        if not self._processes:
            self._start()
        return self._exchange(method, each, case, self._timeout, stopped)

    def _exchange(
        self,
        method: str,
        each: Sequence[tuple[Any, ...]],
        case: Case | None,
        timeout: float,
        stopped: int | None = None,
    ) -> list[Any]:
        for process, arguments in zip(self._processes, each):
            process.send((CALL, (method, arguments)))
        replies = self._replies(case, timeout, stopped)
        errors = {rank: value for rank, (tag, value) in sorted(replies.items()) if tag != DONE}
        if len(replies) == self.size and not errors:
            return [replies[rank][1] for rank in range(self.size)]
        if len(errors) == self.size and all(isinstance(e, Declined) for e in errors.values()):
            raise errors[0]
        fault = self._fault(replies, timeout)
        self.stop()
        raise fault

    def _replies(self, case: Case | None, timeout: float, stopped: int | None) -> dict[int, Reply]:
        """By rank, in the order that they came. A rank that died has the reply ("", None)."""
        replies: dict[int, Reply] = {}
        deadline, is_failing, is_due = time.monotonic() + timeout, False, True
        while len(replies) < self.size and time.monotonic() < deadline:
            if is_due and case:
                self._channel.begin("running the candidate", case, is_candidate=True)
            self._channel.still_working()  # A hang is ours to report, with the ranks at fault.
            is_stopping, is_due = stopped is not None and stopped not in replies, False
            if stopped is not None and is_stopping:
                self._stop_for_a_moment(self._processes[stopped])
            waiting = {p.connection: r for r, p in enumerate(self._processes) if r not in replies}
            for ready in wait(waiting, 0 if is_stopping else _WATCH_SECONDS):
                rank = waiting[ready]  # type: ignore[index]
                try:
                    tag, value = self._processes[rank].receive()
                except (EOFError, OSError):
                    tag, value = "", None
                if tag != ALIVE:
                    replies[rank] = tag, value
                if is_failing or isinstance(value, Declined):
                    continue
                is_failing, is_due = tag not in (ALIVE, DONE), tag == ALIVE
                deadline = time.monotonic() + (_GRACE_SECONDS if is_failing else timeout)
        return replies

    def _stop_for_a_moment(self, process: Fork) -> None:
        time.sleep(random.uniform(0, _RUNNING_SECONDS))
        process.signal(signal.SIGSTOP)
        time.sleep(_STOPPED_SECONDS)
        process.signal(signal.SIGCONT)

    def _where(self, rank: int) -> str:
        with contextlib.suppress(OSError):
            return exit_status.users_place(
                self._setups[rank].stack_file.read_text(errors="replace")
            )
        return ""

    def _fault(self, replies: dict[int, Reply], timeout: float) -> BaseException:
        """A death explains an error on another rank, and an error explains a hang."""
        for rank in (rank for rank, (tag, _) in replies.items() if not tag):
            kind, words = exit_status.ending(self._processes[rank].exit_code(2), self._where(rank))
            return KernelFault(kind, f"rank {rank} {words}")
        for rank, (tag, error) in replies.items():
            if tag != DONE and not isinstance(error, Declined):
                is_fault = isinstance(error, tuple)
                return KernelFault(error[0], f"on rank {rank}, {error[1]}") if is_fault else error
        missing = [rank for rank in range(self.size) if rank not in replies]
        for rank in missing:
            self._processes[rank].signal(signal.SIGUSR1)
        time.sleep(_WATCH_SECONDS)
        stuck = "; ".join(f"rank {rank} hung{self._where(rank)}" for rank in missing)
        return KernelFault("hung", f"{stuck}: no result in {timeout:g} s (timeout= sets the limit)")
