"""Runs a job through an actor, and again elsewhere if its node is lost."""

import pickle
from typing import Any

import ray

from workbench.core.errors import CouldNotRun
from workbench.core.tracebacks import headline
from workbench.workers import protocol
from workbench.workers.cluster import actors
from workbench.workers.cluster.connection import require_connected
from workbench.workers.cluster.host import PRINTED, Message
from workbench.workers.job import Job, Request, Result

_MOST_TRIES = 4


def run(job: Job[Request, Result]) -> Result:
    avoided: set[str] = set()
    for _ in range(_MOST_TRIES):
        try:
            with actors.engaged(job, avoided) as actor:
                job.node = actor.seat.label
                tag, value = _relay(job, actor.handle)
        except ray.exceptions.RayError as error:
            loss = headline(error)
            continue
        except ConnectionError as error:
            raise CouldNotRun(f"the connection to the cluster was lost: {error}") from None
        if tag == protocol.RAISED:
            raise value
        return value
    raise CouldNotRun(f"the cluster lost this job {_MOST_TRIES} times; last, with {loss}")


def _relay(job: Job, host: Any) -> Message:
    ray.get(host.start.remote(pickle.dumps((job.for_a_node(), job.output.limit))))
    line = None
    while True:
        require_connected(ray)
        messages, line = pickle.loads(ray.get(host.poll.remote(job.is_cancelled, line))), None
        for tag, value in messages:
            if tag == protocol.EVENT:
                job.on_event(value)
            elif tag == PRINTED:
                job.output.add(*value)
            elif tag == protocol.READ_LINE:
                line = job.read_line()
            else:
                return tag, value
