"""The choices and recorders in force in this thread or task."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

Choice = str | Callable[..., Any] | None
Calls = Counter[tuple[str, str]]


@dataclass(frozen=True)
class Scope:
    choices: Mapping[str, Choice] = field(default_factory=dict)
    records: tuple[Calls, ...] = ()


DEFAULT = Scope()
current: ContextVar[Scope] = ContextVar("layerops.scope", default=DEFAULT)


@contextmanager
def extended(choices: Mapping[str, Choice], records: tuple[Calls, ...] = ()) -> Iterator[None]:
    outer = current.get()
    token = current.set(Scope({**outer.choices, **choices}, outer.records + records))
    try:
        yield
    finally:
        current.reset(token)


@contextmanager
def record() -> Iterator[Calls]:
    """Count the calls made inside the block, by (op, implementation)."""
    calls: Calls = Counter()
    with extended({}, (calls,)):
        yield calls


def count(op: str, implementation: str) -> None:
    for calls in current.get().records:
        calls[op, implementation] += 1
