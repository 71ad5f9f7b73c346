"""What a worker and its parent say to each other, as (tag, payload) pairs."""

from dataclasses import dataclass
from typing import Any

# To the worker.
JOB, CANCEL, LINE = "job", "cancel", "line"
# From the worker.
ACTIVITY, ALIVE, EVENT, READ_LINE = "activity", "alive", "event", "read line"
SPOILED = "spoiled"
# From the worker, to end a job.
DONE, RAISED, CANCELLED = "done", "raised", "cancelled"


@dataclass(frozen=True)
class Activity:
    """What the worker is about to do: the parent needs it to explain a crash or a hang."""

    description: str
    case: Any = None
    is_candidate: bool = False


class Cancelled(BaseException):
    """The job was stopped on request."""


class WorkerLost(Exception):
    """The worker crashed, exited, hung or ran out of memory."""

    def __init__(self, kind: str, message: str, activity: Activity) -> None:
        super().__init__(message)
        self.kind = kind
        self.activity = activity

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerLost, (self.kind, str(self), self.activity)
