"""Triton. Its objects are known by the names of their classes, since it may not be installed."""

import sys
import types
from collections.abc import Callable
from typing import Any

from workbench.core.tracebacks import is_users_file

NAME = "Triton"
FUNCTION_ATTRIBUTES: tuple[str, ...] = ("fn",)
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def needs_launcher(value: Any) -> bool:
    return type(value).__name__ in ("JITFunction", "Autotuner", "Heuristics")


def as_source(value: Any, nested: Callable[[Any], str]) -> tuple[str, str] | None:
    if (type(value).__module__, type(value).__name__) != ("triton.language.core", "constexpr"):
        return None
    return "triton.language", f"triton.language.constexpr({nested(value.value)})"


def rebuild(function: types.FunctionType, options: dict[str, Any]) -> Any:
    import triton

    return triton.jit(function, **options)


def reduce(value: Any) -> Any:
    if type(value).__name__ != "JITFunction":  # Which holds a lock, and needs its source.
        return None
    if is_users_file(value.fn.__code__.co_filename):
        return rebuild, (value.fn, {name: getattr(value, name) for name in _JIT_OPTIONS})
    return getattr, (sys.modules[value.__module__], value.__name__)
