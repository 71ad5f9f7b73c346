"""A job of ours, for a worker that has been warmed up for checks."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from workbench.workers import job


def _warm_up() -> Iterator[None]:
    from workbench.jobs import warm_up

    return warm_up.steps()


@dataclass
class Job(job.Job[job.Request, job.Result]):
    warm_up: job.WarmUp = field(default=_warm_up, kw_only=True)
