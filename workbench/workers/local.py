"""Keeps a warm worker on this machine for each target, and watches over its jobs."""

import atexit
import os
import threading
import time
from collections import defaultdict
from typing import Any

import psutil

from workbench.devices.targets import Target
from workbench.errors import UsageError
from workbench.workers import protocol
from workbench.workers.job import Job
from workbench.workers.process import WorkerProcess
from workbench.workers.protocol import Activity, WorkerLost

_PATIENCE = 10  # How many timeouts a step may take while a compiler or emulator is seen working.
_OWN_STEP_SECONDS = 600.0
_CANCEL_SECONDS = 2.0  # About what starting a new worker would cost.
_WATCH_SECONDS = 0.1

_workers: dict[Target, WorkerProcess] = {}
_locks: defaultdict[Target, threading.Lock] = defaultdict(threading.Lock)


def memory_limit() -> int:
    """The most that a worker may hold: half the machine, or 3/4 of a JupyterHub or Binder limit."""
    if gigabytes := os.environ.get("WORKBENCH_MEMORY_GB"):
        try:
            return int(float(gigabytes) * 2**30)
        except ValueError:
            raise UsageError(f"WORKBENCH_MEMORY_GB must be a number, not {gigabytes!r}") from None
    if (limit := os.environ.get("MEM_LIMIT", "")).isdigit():
        return int(limit) * 3 // 4
    return psutil.virtual_memory().total // 2


def run(job: Job) -> Any:
    with _locks[job.target]:
        worker = _worker_for(job.target)
        try:
            return _Watch(worker, job).result()
        except WorkerLost as lost:
            # An earlier candidate may have corrupted the heap; only a fresh process is evidence.
            if lost.kind != "crashed" or worker.jobs_begun == 1:
                raise
        return _Watch(_worker_for(job.target), job).result()


def _worker_for(target: Target) -> WorkerProcess:
    if target in _workers and not _workers[target].is_running():
        _workers.pop(target).kill()
    if target not in _workers:
        _workers[target] = WorkerProcess(target.environment())
    return _workers[target]


class _Watch:
    def __init__(self, worker: WorkerProcess, job: Job) -> None:
        self.worker, self.job = worker, job
        self.memory_limit = memory_limit()
        self.cancelled_at: float | None = None
        self.is_reusable = True
        self._begin(Activity("starting"))

    def _begin(self, activity: Activity) -> None:
        self.activity = activity
        self.begun = self.last_alive = time.monotonic()

    def result(self) -> Any:
        job, worker = self.job, self.worker
        worker.jobs_begun += 1
        try:
            payload = (job.function, job.target, job.request, os.getcwd())
            worker.connection.send((protocol.JOB, payload))
            tag, value = self._until_finished()
        except (EOFError, ConnectionError):
            kind, message = worker.how_it_ended(job.output)
            worker.kill()
            raise WorkerLost(kind, message, self.activity) from None
        except BaseException:  # An interrupt too: the job must not run on behind the notebook.
            worker.kill()
            raise
        if not self.is_reusable:
            worker.kill()
        if tag == protocol.RAISED:
            raise value
        if tag == protocol.CANCELLED:
            raise protocol.Cancelled
        return value

    def _until_finished(self) -> tuple[str, Any]:
        inspected = time.monotonic()
        while True:
            match self.worker.receive(_WATCH_SECONDS / 2, self.job.output):
                case protocol.ACTIVITY, activity:
                    self._begin(activity)
                case protocol.ALIVE, _:
                    self.last_alive = time.monotonic()
                case protocol.EVENT, event:
                    self.job.on_event(event)
                case protocol.READ_LINE, _:
                    self._pass_on_a_line()
                case protocol.SPOILED, _:
                    self.is_reusable = False
                case tag, value:
                    return tag, value
            self._obey_cancel()
            if time.monotonic() - inspected > _WATCH_SECONDS:
                inspected = time.monotonic()
                self._enforce_limits()

    def _pass_on_a_line(self) -> None:
        self.worker.connection.send((protocol.LINE, self.job.read_line()))
        self._begin(self.activity)

    def _obey_cancel(self) -> None:
        if not self.job.is_cancelled:
            return
        if self.cancelled_at is None:
            self.cancelled_at = time.monotonic()
            self.worker.connection.send((protocol.CANCEL, None))
        elif time.monotonic() - self.cancelled_at > _CANCEL_SECONDS:
            raise protocol.Cancelled

    def _enforce_limits(self) -> None:
        resident, is_compiling = self.worker.family(self.memory_limit)
        if resident > self.memory_limit:
            message = (
                f"took more than {self.memory_limit / 2**30:.1f} GB of memory"
                f"{self.worker.where_it_is(self.job.output)} (WORKBENCH_MEMORY_GB sets the limit)"
            )
            raise WorkerLost("out_of_memory", message, self.activity)
        now = time.monotonic()
        if is_compiling:
            self.last_alive = now
        timeout = self.job.timeout if self.activity.is_candidate else _OWN_STEP_SECONDS
        if now - self.last_alive > timeout:
            where = self.worker.where_it_is(self.job.output)
            message = f"hung{where}: no result in {timeout:g} s (timeout= sets the limit)"
            raise WorkerLost("hung", message, self.activity)
        if now - self.begun > _PATIENCE * timeout:
            message = f"was still compiling or emulating after {_PATIENCE * timeout:g} s"
            slow = Activity(self.activity.description, self.activity.case)
            raise WorkerLost("too_slow", f"{message} (timeout= sets the limit)", slow)


def shutdown() -> None:
    while _workers:
        _workers.popitem()[1].kill()


def _disown() -> None:
    """A forked child must not hold the lifelines open, or talk to its parent's workers."""
    while _workers:
        _workers.popitem()[1].close_handles()
    _locks.clear()


atexit.register(shutdown)
os.register_at_fork(after_in_child=_disown)
