"""A widget's arguments as the notebook has them now, though their cells have run again."""

import linecache
import sys
from typing import Any

from workbench.candidates.dependencies import defined_as, global_names
from workbench.core.tracebacks import is_users_file

Variable = tuple[dict[str, Any], str]  # A namespace, and a name in it.


def _passed_as(value: Any) -> Variable | None:
    """The variable that the calling cell read it from.

    One that the cell itself assigns does not count: a later cell that reuses `x` means another.
    """
    frame: Any = sys._getframe()
    while frame and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "<module>":
        return None
    try:
        read = global_names("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return None
    namespace = frame.f_globals
    names = (name for name in frame.f_code.co_names if name in read and name in namespace)
    return next(((namespace, name) for name in names if namespace[name] is value), None)


class Followed:
    def __init__(self, value: Any) -> None:
        self._value = value
        self.variable = None if value is None else _passed_as(value) or defined_as(value)
        self._parts: dict[Any, Followed] = {}
        if not self.variable and type(value) in (tuple, list, dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            parts = {key: Followed(item) for key, item in items}
            self._parts = {key: part for key, part in parts.items() if part.variable or part._parts}

    def now(self) -> Any:
        """A deleted variable keeps its last value."""
        if self.variable:
            namespace, name = self.variable
            self._value = namespace.get(name, self._value)
        if not self._parts:
            return self._value
        parts = {key: part.now() for key, part in self._parts.items()}
        if isinstance(self._value, dict):
            return self._value | parts
        return type(self._value)(parts.get(at, item) for at, item in enumerate(self._value))
