"""This process's actors: each holds one seat, stays warm for a while, and then gives it back."""

import contextlib
import os
import threading
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from workbench.core.errors import CouldNotRun, UsageError
from workbench.workers.cluster import nodes, versions
from workbench.workers.cluster.connection import connection_id, require_connected
from workbench.workers.cluster.host import Host
from workbench.workers.cluster.nodes import Seat
from workbench.workers.job import Job

_IDLE_SECONDS = 120.0
_NEXT_NODE_SECONDS = 3.0  # A node that has not answered by then may be busy, so ask one more.
_LEAST_WAIT_SECONDS = 60.0
_WATCH_SECONDS = 0.1


@dataclass(eq=False)
class Actor:
    seat: Seat
    handle: Any
    greeting: Any
    is_busy: bool = True
    idle_timer: threading.Timer | None = None

    def dismiss(self) -> None:
        """Its workers die with it."""
        with _lock:
            if _actors.get(self.seat) is self:
                del _actors[self.seat]
            if self.idle_timer:
                self.idle_timer.cancel()
        with contextlib.suppress(CouldNotRun, Exception):  # It went with an earlier connection.
            require_connected(ray)
            ray.kill(self.handle)

    def rest(self) -> None:
        with _lock:
            self.is_busy = False
            self.idle_timer = threading.Timer(_IDLE_SECONDS, self.dismiss_if_idle)
            self.idle_timer.daemon = True
            self.idle_timer.start()

    def dismiss_if_idle(self) -> None:
        with _lock:
            if not self.is_busy:
                self.dismiss()


_lock = threading.RLock()
_actors: dict[Seat, Actor] = {}
_connection: list[Hashable] = []  # The one that the actors belong to.


def _wake(seats: list[Seat]) -> Actor | None:
    with _lock:
        actor = next((_actors[s] for s in seats if s in _actors and not _actors[s].is_busy), None)
        if actor and actor.idle_timer:
            actor.is_busy = True
            actor.idle_timer.cancel()
        return actor


def _hire(seats: list[Seat]) -> Actor | None:
    with _lock:
        if not (seat := next((seat for seat in seats if seat not in _actors), None)):
            return None
        needs = dict(seat.needs)
        options = {"num_cpus": needs.pop("CPU"), "num_gpus": needs.pop("GPU", 0)}
        here = NodeAffinitySchedulingStrategy(seat.node_id, soft=False)
        handle = ray.remote(**options, resources=needs, scheduling_strategy=here)(Host).remote()
        _actors[seat] = Actor(seat, handle, handle.greet.remote())
        return _actors[seat]


def _make_way(seat: Seat) -> None:
    """An idle actor of our own may hold what the seat needs."""
    with _lock:
        for other in list(_actors.values()):
            if other.seat.node_id == seat.node_id and other.seat.needs != seat.needs:
                other.dismiss_if_idle()


def _has_answered(actor: Actor, avoided: set[str]) -> bool:
    if not ray.wait([actor.greeting], timeout=0)[0]:
        return False
    try:
        versions.require_same(ray.get(actor.greeting), actor.seat.label)
    except ray.exceptions.RayError as error:
        if "ModuleNotFoundError" not in str(error) and "ImportError" not in str(error):
            avoided.add(actor.seat.node_id)
            raise
        raise UsageError(
            f"{actor.seat.label} cannot import the workbench; install kernel-workbench[ray] there "
            f"({str(error).strip().splitlines()[-1]})"
        ) from None
    return True


def _find(job: Job, avoided: set[str]) -> Actor:
    """A warm actor if one is free, else the first new one to get its seat."""
    asked: list[Actor] = []
    waiting_since = asked_at = time.monotonic()
    seats = _seats(job, avoided)
    try:
        while True:
            job.stop_if_cancelled()
            require_connected(ray)
            if actor := _wake(seats):
                return actor
            now = time.monotonic()
            is_due = now - asked_at > _NEXT_NODE_SECONDS
            if is_due:
                seats, asked_at = _seats(job, avoided), now
            if (is_due or not asked) and (actor := _hire(seats)):
                asked.append(actor)
            for actor in asked:
                _make_way(actor.seat)
                if _has_answered(actor, avoided):
                    asked.remove(actor)
                    return actor
            if not asked:  # Our own jobs have every seat, and each of those has its own limits.
                waiting_since = now
            elif now - waiting_since > (limit := max(job.timeout, _LEAST_WAIT_SECONDS)):
                raise CouldNotRun(
                    f"other work has held every {job.target.name} device of the cluster for "
                    f"{limit:g} s (a longer timeout= waits longer)"
                )
            time.sleep(_WATCH_SECONDS)
    finally:
        for actor in asked:
            actor.dismiss()


def _seats(job: Job, avoided: set[str]) -> list[Seat]:
    """Ray lists a dead node as alive for some seconds, so one that has failed us comes last."""
    seats = nodes.seats(job.target, job.devices)
    with _lock:
        if _connection != (current := [connection_id(ray)]):
            _actors.clear()
            _connection[:] = current
    return [seat for seat in seats if seat.node_id not in avoided] or seats


@contextlib.contextmanager
def engaged(job: Job, avoided: set[str]) -> Iterator[Actor]:
    actor = _find(job, avoided)
    try:
        yield actor
    except BaseException:  # An interrupt too: the job must not run on behind the notebook.
        avoided.add(actor.seat.node_id)
        actor.dismiss()
        raise
    actor.rest()


def shutdown() -> None:
    for actor in list(_actors.values()):
        actor.dismiss()


os.register_at_fork(after_in_child=_actors.clear)
