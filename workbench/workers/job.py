"""One piece of work for a worker, and how its caller follows it."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from workbench.core.targets import Target
from workbench.workers.channel import Channel
from workbench.workers.output import Output
from workbench.workers.protocol import Cancelled

if TYPE_CHECKING:  # The caller's process imports no torch.
    from workbench.devices.device import Device

Request = TypeVar("Request")
Result = TypeVar("Result")
# A call imports what jobs need. Each step of what it returns then warms an idle fork a little.
WarmUp = Callable[[], Iterator[None]]
DEFAULT_TIMEOUT = 60.0


def _ignore(event: Any) -> None:
    """Unlike a lambda, this can be pickled."""


def _typed_line() -> str:
    try:
        return input() + "\n"
    except EOFError:
        return ""


@dataclass
class Job(Generic[Request, Result]):
    """`function` runs in the worker. It and `warm_up` are sent by name, so a module defines them.

    A job that is tried again, on another node, sends its events again.
    """

    function: Callable[[Request, "Device", Channel], Result]
    target: Target
    request: Request
    timeout: float = DEFAULT_TIMEOUT
    on_event: Callable[[Any], None] = _ignore
    cancel: threading.Event | None = None
    output: Output = field(default_factory=Output)
    devices: int = 1  # How many a cluster must reserve for it, on one node.
    read_line: Callable[[], str] = _typed_line
    warm_up: WarmUp = field(kw_only=True)
    node: str = ""  # Of a cluster: set once it runs there.

    @property
    def is_cancelled(self) -> bool:
        return bool(self.cancel and self.cancel.is_set())

    def stop_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise Cancelled

    def located(self, hardware: str) -> str:
        """For a report's `ran_on`."""
        return f"{hardware}, on {self.node}" if self.node else hardware

    def for_a_node(self) -> "Job[Request, Result]":
        target = replace(self.target, cluster=None)
        return Job(self.function, target, self.request, self.timeout, warm_up=self.warm_up)
