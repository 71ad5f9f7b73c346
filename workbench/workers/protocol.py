"""What a worker and its owner say to each other, as (tag, payload) pairs."""

from typing import Any

from workbench.workers.activity import Activity

# To the worker.
PREPARE, JOB, CALL, CANCEL, LINE = "prepare", "job", "call", "cancel", "line"
# From the worker.
ALIVE, EVENT, EVENTS, READ_LINE, NEEDS_RESTART = "alive", "event", "events", "read line", "restart"
# From the worker, to end a job or a call.
DONE, RAISED, CANCELLED, ENDED = "done", "raised", "cancelled", "ended"


class Cancelled(BaseException):
    """The job was stopped on request."""


class ProcessEnded(BaseException):
    """A process that the job had forked is gone. Its arguments are its exit code and name."""


class WorkerLost(Exception):
    """A process of the job crashed, exited, hung or ran out of memory."""

    def __init__(self, kind: str, message: str, activity: Activity, rank: str = "") -> None:
        super().__init__(message)
        self.kind, self.activity, self.rank = kind, activity, rank

    @property
    def fault(self) -> str:
        """In words that blame the candidate."""
        return f"{self.rank or 'it'} {self}"

    @property
    def reason(self) -> str:
        """In words that say why there is no result."""
        on_case = f", on {self.activity.case}" if self.activity.case else ""
        return f"{self.rank or 'the worker'} {self}, while {self.activity.description}{on_case}"

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerLost, (self.kind, str(self), self.activity, self.rank)
