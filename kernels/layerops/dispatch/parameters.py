"""Names the arguments of a call, so that all ways of writing it are one call."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any


def is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


class Parameters:
    def __init__(self, signature: inspect.Signature | None) -> None:
        every = signature.parameters.values() if signature else ()
        self._names = [p.name for p in every if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.defaults = {p.name: p.default for p in every if p.default is not p.empty}
        self._has_objects = not all(map(is_scalar, self.defaults.values()))

    def positional(self, count: int) -> list[str]:
        if count <= len(self._names):
            return self._names[:count]
        return self._names + [f"argument{at}" for at in range(len(self._names), count)]

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """With the defaults filled in, and None if an argument is given twice."""
        given = dict(zip(self.positional(len(args)), args), **kwargs)
        return self.defaults | given if len(given) == len(args) + len(kwargs) else None

    def is_default(self, name: str, value: Any) -> bool:
        if name not in self.defaults:
            return False
        default = self.defaults[name]
        return value is default or (
            is_scalar(value) and type(value) is type(default) and value == default
        )

    def significant(self, named: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        """A default that is no scalar says nothing, and may have no text that lasts."""
        if not self._has_objects:
            return named.items()
        return ((n, v) for n, v in named.items() if is_scalar(v) or not self.is_default(n, v))
