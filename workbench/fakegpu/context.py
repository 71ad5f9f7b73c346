"""A fake device's settings, and who hears of what it sees."""

from dataclasses import dataclass
from typing import Protocol

from workbench.core.chips import CompiledKernel
from workbench.fakegpu.raised_errors import RaisedErrors


@dataclass(frozen=True)
class Debugging:
    """Which program's `print` and `breakpoint()` are live."""

    program: tuple[int, ...]


class Listener(Protocol):
    def note(self, text: str) -> None: ...

    def on_compiled(self, kernel: CompiledKernel) -> None: ...

    def on_programs(self, count: int) -> None: ...

    def on_mocked_call(self, name: str) -> None: ...


@dataclass
class Context:
    name: str  # Of the device, for messages.
    errors: RaisedErrors
    listener: Listener
    exhaustive: bool = False
    debugging: Debugging | None = None
    config: int = 0  # Which of an autotuned kernel's configurations runs,
    config_count: int = 1  # and how many of them the candidate has shown.
