"""The jobs of `bench` and `tune`, shared among a cluster's devices."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from workbench.core.targets import Target
from workbench.jobs.entries import Job, list_cases
from workbench.jobs.requests import BenchRequest
from workbench.workers import pool
from workbench.workers.channel import Channel
from workbench.workers.job import Result
from workbench.workers.output import Output

if TYPE_CHECKING:
    from workbench.devices.device import Device


def timing_job(
    function: Callable[[BenchRequest, "Device", Channel], Result],
    where: Target,
    request: BenchRequest,
    cancel: threading.Event | None,
) -> Job[BenchRequest, Result]:
    job = Job(function, where, request, request.timeout, cancel=cancel)
    job.output = Output(echo=False)  # The check has shown what it prints.
    job.devices = request.layer.world_size or 1
    return job


def shares(
    request: BenchRequest, where: Target, cancel: threading.Event | None
) -> list[BenchRequest]:
    """On a cluster one input is one job: its peers run beside it, and a lost node costs just it."""
    # A collective's times are read as one curve, so they must all come from one machine.
    if where.cluster is None or where.is_fake or request.layer.world_size:
        return [request]
    cases = pool.run(timing_job(list_cases, where, request, cancel))
    return [replace(request, cases=(case,)) for case in cases]
