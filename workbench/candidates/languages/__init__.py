"""What it takes to send each kernel language's objects to a worker. A language is one module."""

from collections.abc import Callable
from typing import Any, Protocol

from workbench.candidates.languages import python, triton


class Language(Protocol):
    """It must not import its compiler until a kernel is rebuilt: the caller may not have it."""

    NAME: str
    FUNCTION_ATTRIBUTES: tuple[str, ...]  # Where its decorators keep the function that they wrap.

    def needs_launcher(self, value: Any) -> bool:
        """Whether this is a kernel that takes a grid, and so cannot be a candidate by itself."""

    def as_source(self, value: Any, nested: Callable[[Any], str]) -> tuple[str, str] | None:
        """A module to import and an expression that rebuild this constant, if it is one of its."""

    def reduce(self, value: Any) -> Any:
        """What `__reduce__` should give for an object of its that does not pickle, or None."""


LANGUAGES: tuple[Language, ...] = (triton, python)
