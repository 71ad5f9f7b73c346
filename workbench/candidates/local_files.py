"""Freezes the user's own modules that a piece of source imports."""

import ast
import contextlib
import tokenize
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from importlib.util import resolve_name

from workbench.core.tracebacks import is_users_file


def read_source(path: str) -> str:
    with tokenize.open(path) as file:
        return file.read()


def _imported_names(text: str, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _users_modules(dotted: str, search_path: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The (file, package) of each module along a dotted name, found without importing any."""
    parts = dotted.split(".")
    for depth, part in enumerate(parts, 1):
        spec = PathFinder.find_spec(part, list(search_path))
        if spec is None or (spec.origin and not is_users_file(spec.origin)):
            return
        search_path = list(spec.submodule_search_locations or ())
        if spec.origin and spec.origin.endswith(".py"):
            yield spec.origin, ".".join(parts[: depth if search_path else depth - 1])


def imported_files(text: str, package: str, search_path: Sequence[str]) -> dict[str, str]:
    files: dict[str, str] = {}
    waiting = [(text, package)]
    while waiting:
        # A sibling that does not parse is reported by the worker, if it is really imported.
        with contextlib.suppress(SyntaxError, UnicodeDecodeError):
            for name in _imported_names(*waiting.pop()):
                for path, its_package in _users_modules(name, search_path):
                    if path not in files:
                        files[path] = read_source(path)
                        waiting.append((files[path], its_package))
    return files
