"""`diff`: where one case's output is wrong. The tensors stay in the worker; a tile comes back."""

import threading
from collections.abc import Mapping
from typing import Any

from workbench.candidates.capture import Candidate, freeze
from workbench.candidates.op_ref import OpRef
from workbench.core.case import Case
from workbench.core.declarations import FakeDevice
from workbench.core.errors import CouldNotRun
from workbench.core.reports.diff import Diff, Window
from workbench.core.targets import Target
from workbench.jobs import target_choice
from workbench.jobs.entries import Job, run_diff
from workbench.jobs.requests import DiffRequest
from workbench.views import text
from workbench.workers import pool
from workbench.workers.output import Output
from workbench.workers.protocol import WorkerLost


class DiffReport(Diff):
    __repr__ = text.diff_text


def diff(
    op: Candidate | OpRef,
    candidate: Candidate,
    case: str | Case = "",
    *,
    against: Candidate | None = None,
    output: str | None = None,
    window: Window | None = None,
    target: str | FakeDevice | Target | None = None,
    example: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    timeout: float = pool.DEFAULT_TIMEOUT,
    cancel: threading.Event | None = None,
) -> DiffReport:
    """The candidate's errors on one case, against the fp64 reference or another candidate."""
    where, case = target_choice.resolve(target), Case.parse(case)
    try:
        other = None if against is None else freeze(against)
        layer = OpRef.of(op, example, kwargs)
        request = DiffRequest(layer, freeze(candidate), case, other, backward, output, window)
        job = Job(run_diff, where, request, timeout)
        job.cancel, job.output = cancel, Output(echo=False)
        return DiffReport(**vars(pool.run(job)))
    except CouldNotRun as reason:
        return DiffReport(case, str(reason))
    except WorkerLost as lost:
        return DiffReport(case, lost.fault)
