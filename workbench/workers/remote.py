"""An object in a fresh fork of the template. A job runs a candidate in one, apart from itself."""

import contextlib
import select
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from workbench.core.errors import CouldNotRun
from workbench.core.targets import Target
from workbench.devices.device import Device
from workbench.workers import preload, protocol
from workbench.workers.channel import FLUSH_SECONDS, Channel, soon
from workbench.workers.environment import Caller
from workbench.workers.forks import Fork
from workbench.workers.job import WarmUp

Served = TypeVar("Served")
Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")
_EXIT_SECONDS = 2.0

_spares: dict[Target, Fork] = {}
_open: list["Remote[Any]"] = []


def outcome_of(call: Callable[[], Any], channel: Channel) -> tuple[str, Any]:
    """The message that ends a job or a call. An error that is not one of ours is our bug."""
    try:
        return protocol.DONE, call()
    except protocol.Cancelled:
        return protocol.CANCELLED, None
    except protocol.ProcessEnded as ended:
        return protocol.ENDED, ended.args
    except BaseException as error:
        if type(error).__module__.startswith("workbench."):
            return protocol.RAISED, error
        channel.needs_restart = True
        return protocol.RAISED, CouldNotRun(f"the worker failed:\n{traceback.format_exc()}")


def answer_calls(kind: Callable[[Device, Channel], Any], device: Device, channel: Channel) -> None:
    """The fork's one job."""
    served = kind(device, channel)
    while True:
        channel.has_a_message(spins=True)
        method, args, kwargs = channel.receive()[1]
        outcome = outcome_of(partial(method, served, *args, **kwargs), channel)
        preload.request(device.target.is_fake)
        if channel.needs_restart:
            channel.send(protocol.NEEDS_RESTART)
        channel.send(*outcome)


def is_shareable(device: Device) -> bool:
    """Whether several processes may use it at once. Gaudi and TPU allow only one."""
    return device.torch_device.type in ("cpu", "meta", "cuda")


def keep_a_spare(device: Device, warm_up: WarmUp) -> None:
    """So that the next job finds a fork with its device open, which on a GPU takes a while."""
    if device.target not in _spares and is_shareable(device):
        spare = _spares[device.target] = Fork()
        spare.send((protocol.PREPARE, (device.target, warm_up, False)))


def end_job() -> None:
    for each in [each for each in _open if not each.outlives_job or each.is_busy]:
        each.close()


class Remote(Generic[Served]):
    """`kind(device, channel)`, on this target. It is killed when the job ends.

    `outlives_job` is for one that will run none of a user's code.
    """

    def __init__(
        self,
        kind: Callable[[Device, Channel], Served],
        target: Target,
        channel: Channel,
        outlives_job: bool = False,
        name: str = "",
    ) -> None:
        self._channel, self._holds_device = channel, not (target.is_fake or target.name == "cpu")
        spare = _spares.pop(target, None)
        self.fork = spare if spare and spare.is_running() else Fork()
        self.outlives_job, self.name, self.is_busy = outlives_job, name, False
        self.spins = True  # While it waits for an answer.
        self._incoming = select.poll()
        for connection in (self.fork.connection, channel.connection):
            self._incoming.register(connection, select.POLLIN)
        _open.append(self)
        self.fork.send((protocol.JOB, (answer_calls, target, kind, Caller.here())))

    def start(
        self,
        method: Callable[Concatenate[Served, Parameters], Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Callable[[], Result]:
        """Gives a function that waits for the result, which must be taken before the next call."""
        self.is_busy = True
        self.fork.send((protocol.CALL, (method, args, kwargs)))
        return self._result

    def call(
        self,
        method: Callable[Concatenate[Served, Parameters], Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        return self.start(method, *args, **kwargs)()

    def _result(self) -> Any:
        while self.is_busy:
            self.receive()
        return vars(self).pop("_value")

    def receive(self) -> None:
        """Waits for its next message, which may end the call. Raises what the call raised."""
        match self._next_message():
            case protocol.DONE, value:
                self.is_busy, self._value = False, value
            case protocol.RAISED, error:
                self.is_busy = False
                raise error
            case protocol.NEEDS_RESTART, _:
                self._channel.needs_restart = True
            case protocol.READ_LINE, _:
                self.fork.send((protocol.LINE, self._channel.read_line()))
            case tag, value:
                self._channel.send(tag, value)

    def _next_message(self) -> tuple[str, Any]:
        with contextlib.suppress(EOFError, OSError):
            # A child of its own may hold the connection open, so its end is watched for too.
            while (
                ready := soon(self._incoming, FLUSH_SECONDS, self.spins)
            ) or self.fork.is_running():
                if self._channel.connection.fileno() in ready:
                    self._channel.receive()  # Which can only be to cancel.
                elif ready:
                    return self.fork.receive()
                self._channel.flush()
        raise protocol.ProcessEnded(self.fork.exit_code(_EXIT_SECONDS), self.name)

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            self.fork.kill(waits=self._holds_device)


@contextlib.contextmanager
def taking_turns(
    remotes: Iterable[Remote[Served]],
) -> Iterator[Callable[[Remote[Served]], Remote[Served]]]:
    """Gives a function that stops all but one, so that no other's threads take its cores."""
    everyone = set(remotes)
    running = set(everyone)
    for remote in everyone:
        remote.spins = False

    def turn_to(chosen: Remote[Served]) -> Remote[Served]:
        for other in running - {chosen}:
            other.fork.signal(signal.SIGSTOP)
        if chosen not in running:
            chosen.fork.signal(signal.SIGCONT)
        running.clear()
        running.add(chosen)
        return chosen

    try:
        yield turn_to
    finally:
        for stopped in everyone - running:
            stopped.fork.signal(signal.SIGCONT)
