"""Shares a timing's inputs among a cluster's devices.

One input is one job, so its peers are timed beside it, and a lost node costs just that input.
"""

import threading
from dataclasses import replace

from workbench.devices.targets import Target
from workbench.timing.request import BenchRequest
from workbench.workers import pool
from workbench.workers.output import Output


def timing_job(
    function: str, where: Target, request: BenchRequest, cancel: threading.Event | None
) -> pool.Job:
    job = pool.Job(function, where, request, request.timeout, cancel=cancel)
    job.output = Output(echo=False)  # The check has shown what it prints.
    job.devices = request.layer.world_size or 1
    return job


def shares(
    request: BenchRequest, where: Target, cancel: threading.Event | None
) -> list[BenchRequest]:
    # A collective's times are read as one curve, so they must all come from one machine.
    if where.cluster is None or where.is_fake or request.layer.world_size:
        return [request]
    cases = pool.run(timing_job("workbench.timing.listing:cases", where, request, cancel))
    return [replace(request, cases=(case,)) for case in cases]
