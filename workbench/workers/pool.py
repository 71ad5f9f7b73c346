"""Sends jobs to where their target is: a worker on this machine, or on a cluster's node."""

import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import islice
from typing import TypeVar

from workbench.core.errors import UsageError
from workbench.core.targets import Target
from workbench.workers import local
from workbench.workers.cluster import nodes
from workbench.workers.cluster.connection import connect
from workbench.workers.job import DEFAULT_TIMEOUT, Job, Request, Result
from workbench.workers.protocol import Cancelled

__all__ = ["DEFAULT_TIMEOUT", "fan_out", "run", "shutdown"]
Item = TypeVar("Item")
_WATCH_SECONDS = 0.1


def run(job: Job[Request, Result]) -> Result:
    """The job's result. Raises what it raised, or WorkerLost, or Cancelled."""
    if not job.timeout > 0:
        raise UsageError(f"timeout must be above zero, not {job.timeout}")
    if job.target.cluster is None:
        return local.run(job)
    connect(job.target.cluster)
    from workbench.workers.cluster import relay

    return relay.run(job)


def fan_out(
    target: Target,
    work: Callable[[Item, threading.Event | None], None],
    items: Iterable[Item],
    cancel: threading.Event | None = None,
) -> None:
    """`work(item, cancel)` for each item: in turn here, and on a cluster one for each device.

    Items are drawn only as they are needed. The first error stops the rest, and is raised.
    """
    if target.cluster is None:
        for item in items:
            work(item, cancel)
        return
    remaining, lock, stop = iter(items), threading.Lock(), threading.Event()

    def serve() -> None:
        while not stop.is_set():
            with lock:
                drawn = list(islice(remaining, 1))
            if not drawn:
                return
            work(drawn[0], stop)

    width = len(nodes.seats(target))
    with ThreadPoolExecutor(width) as threads:
        waiting = {threads.submit(serve) for _ in range(width)}
        try:
            while waiting:
                done, waiting = wait(waiting, _WATCH_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if cancel and cancel.is_set():
                    raise Cancelled
        finally:
            stop.set()


def shutdown() -> None:
    """Stop every worker, on a cluster too, and free what it holds. The next call starts one."""
    local.shutdown()
    if actors := sys.modules.get("workbench.workers.cluster.actors"):
        actors.shutdown()
