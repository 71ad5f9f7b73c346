"""Keeps a warm template on this machine for each target, and watches over its jobs."""

import atexit
import os
import threading
import time
from collections import defaultdict
from functools import partial
from typing import Any

from workbench.core.resources import memory_limit
from workbench.core.targets import Target
from workbench.workers import protocol
from workbench.workers.activity import Activity
from workbench.workers.environment import Caller
from workbench.workers.job import Job, Request, Result, WarmUp
from workbench.workers.process import Template
from workbench.workers.protocol import WorkerLost

_PATIENCE = 10  # How many timeouts a step may take while a compiler or emulator is seen working.
_OWN_STEP_SECONDS = 600.0
_CANCEL_SECONDS = 2.0  # A worker that stops by itself keeps its cached results.
_WATCH_SECONDS = 0.1

_templates: dict[Target, Template] = {}
_locks: defaultdict[Target, threading.Lock] = defaultdict(threading.Lock)


def run(job: Job[Request, Result]) -> Result:
    with _locks[job.target]:
        return _Watch(_template_for(job.target, job.warm_up), job).result()


def _template_for(target: Target, warm_up: WarmUp) -> Template:
    if target in _templates and not _templates[target].is_current():
        _templates.pop(target).kill()
    if target not in _templates:
        _templates[target] = Template(target, warm_up)
    if not _templates[target].worker.is_running():
        _templates[target].replace_worker()
    return _templates[target]


class _Watch:
    def __init__(self, template: Template, job: Job) -> None:
        self.template, self.worker, self.job = template, template.worker, job
        self.memory_limit = memory_limit()
        self.cancelled_at: float | None = None
        self.is_reusable = True
        template.activity.news()  # The last job's.
        self._begin(Activity("starting"))

    def _begin(self, activity: Activity) -> None:
        self.activity = activity
        self.begun = self.last_alive = time.monotonic()

    def _follow(self) -> None:
        if activity := self.template.activity.news():
            self._begin(activity)

    def result(self) -> Any:
        try:
            tag, value = self._outcome()
        except BaseException:  # An interrupt too: the job must not run on behind the notebook.
            self.is_reusable = False
            raise
        finally:
            self._tidy()
        if tag == protocol.RAISED:
            raise value
        if tag == protocol.CANCELLED:
            raise protocol.Cancelled
        return value

    def _outcome(self) -> tuple[str, Any]:
        job, template = self.job, self.template
        try:
            self.worker.send((protocol.JOB, (job.function, job.target, job.request, Caller.here())))
            tag, value = self._until_finished()
        except (EOFError, ConnectionError):
            tag, value, self.is_reusable = protocol.ENDED, (template.workers_exit_code(), ""), False
        if tag == protocol.ENDED:
            self._follow()
            code, rank = value
            kind, message = template.how_it_ended(code, job.output)
            return protocol.RAISED, WorkerLost(kind, message, self.activity, rank)
        return tag, value

    def _tidy(self) -> None:
        if self.template not in _templates.values():  # Another thread has shut it down.
            return
        if not self.is_reusable:
            self.template.replace_worker()
        self.template.drain(self.job.output)
        self.template.prepare_for_a_job()

    def _until_finished(self) -> tuple[str, Any]:
        inspected = time.monotonic()
        while True:
            match self.template.receive(_WATCH_SECONDS / 2, self.job.output):
                case protocol.ALIVE, _:
                    self.last_alive = time.monotonic()
                case protocol.EVENTS, events:
                    for event in events:
                        self.job.on_event(event)
                case protocol.READ_LINE, _:
                    self._pass_on_a_line()
                case protocol.NEEDS_RESTART, _:
                    self.is_reusable = False
                case tag, value:
                    return tag, value
            self._obey_cancel()
            if time.monotonic() - inspected > _WATCH_SECONDS:
                inspected = time.monotonic()
                self._enforce_limits()

    def _pass_on_a_line(self) -> None:
        self.worker.send((protocol.LINE, self.job.read_line()))
        self._begin(self.activity)

    def _obey_cancel(self) -> None:
        if not self.job.is_cancelled:
            return
        if self.cancelled_at is None:
            self.cancelled_at = time.monotonic()
            self.worker.send((protocol.CANCEL, None))
        elif time.monotonic() - self.cancelled_at > _CANCEL_SECONDS:
            raise protocol.Cancelled

    def _enforce_limits(self) -> None:
        usage = self.template.usage(self.memory_limit)
        self._follow()
        if usage.resident_bytes > self.memory_limit:
            message = (
                f"took more than {self.memory_limit / 2**30:.1f} GB of memory"
                f"{self.template.where_it_is(self.job.output)} (WORKBENCH_MEMORY_GB sets the limit)"
            )
            raise WorkerLost("out_of_memory", message, self.activity)
        now = time.monotonic()
        if usage.is_compiling:
            self.last_alive = now
        timeout = self.job.timeout if self.activity.is_candidate else _OWN_STEP_SECONDS
        if now - self.last_alive > timeout:
            where = partial(self.template.where_it_is, self.job.output)
            late = f"no result in {timeout:g} s (timeout= sets the limit)"
            stuck = [f"{name} hung{where(pid)}" for name, pid in self.activity.ranks]
            message = f"gave {late}: {'; '.join(stuck)}" if stuck else f"hung{where()}: {late}"
            raise WorkerLost("hung", message, self.activity)
        if now - self.begun > _PATIENCE * timeout:
            message = f"was still compiling or emulating after {_PATIENCE * timeout:g} s"
            slow = Activity(self.activity.description, self.activity.case)
            raise WorkerLost("too_slow", f"{message} (timeout= sets the limit)", slow)


def shutdown() -> None:
    while _templates:
        _templates.popitem()[1].kill()


def _disown() -> None:
    """A forked child must not hold the lifelines open, or talk to its parent's workers."""
    while _templates:
        _templates.popitem()[1].close_handles()
    _locks.clear()


atexit.register(shutdown)
os.register_at_fork(after_in_child=_disown)
