"""Finds the source of everything that a function uses from its namespace, across cells too."""

import ast
import contextlib
import inspect
import linecache
import symtable
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.candidates.languages import LANGUAGES
from workbench.candidates.snapshot import Chunk
from workbench.core.tracebacks import is_users_file

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_FUNCTION_ATTRIBUTES = [name for each in LANGUAGES for name in each.FUNCTION_ATTRIBUTES]


class NoSource(Exception):
    """A dependency cannot be written as source."""


def innermost_function(value: Any) -> types.FunctionType | None:
    if inspect.isclass(value):
        found = (innermost_function(getattr(m, "__func__", m)) for m in vars(value).values())
        return next((f for f in found if f and is_users_file(f.__code__.co_filename)), None)
    for attribute in _FUNCTION_ATTRIBUTES:
        inner = getattr(value, "__dict__", {}).get(attribute)
        if callable(inner):
            return innermost_function(inner)
    return value if inspect.isfunction(value) else None


def defined_as(value: Any) -> tuple[dict[str, Any], str] | None:
    """The namespace and name that a function's `def` put it under, if it is still there."""
    function = None if inspect.isclass(value) else innermost_function(value)
    if function and function.__globals__.get(function.__name__) is value:
        return function.__globals__, function.__name__
    return None


def bound_names(text: str) -> list[str]:
    """The module-level names that `text` binds; none if it does not parse."""
    try:
        symbols = symtable.symtable(text, "<snapshot>", "exec").get_symbols()
    except SyntaxError:
        return []
    return [each.get_name() for each in symbols if each.is_assigned() or each.is_imported()]


def global_names(text: str) -> list[str]:
    """The module-level names that `text` reads and does not itself bind."""

    def read_in(table: symtable.SymbolTable) -> Iterator[str]:
        read = (each for each in table.get_symbols() if each.is_global() and each.is_referenced())
        yield from (each.get_name() for each in read)
        for child in table.get_children():
            yield from read_in(child)

    names, bound = read_in(symtable.symtable(text, "<snapshot>", "exec")), bound_names(text)
    return [name for name in dict.fromkeys(names) if name not in bound]


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


class Dependencies:
    """Collects chunks in an order that can be run: each after those it needs."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.imports: list[str] = []
        self.chunks: list[Chunk] = []
        self.files: dict[str, str] = {}
        self._seen: set[str] = set()

    def all_chunks(self) -> tuple[Chunk, ...]:
        header = [Chunk("\n".join(sorted(set(self.imports))))] if self.imports else []
        return (*header, *self.chunks)

    def add_chunk(self, chunk: Chunk) -> None:
        for name in global_names(chunk.text):
            self.add_name(name, chunk.text)
        self.chunks.append(chunk)

    def add_name(self, name: str, used_in: str = "") -> None:
        if name not in self.namespace or name.startswith("__"):
            return
        value = self.namespace[name]
        if inspect.ismodule(value):
            self._add_module(name, value, used_in)
        elif name not in self._seen:
            self._seen.add(name)
            self._add_value(name, value)

    def _add_module(self, name: str, module: types.ModuleType, used_in: str) -> None:
        alias = "" if name == module.__name__ else f" as {name}"
        self.imports.append(f"import {module.__name__}{alias}")
        # `import a.b` binds only `a`, so the submodules in use are found from the text.
        for node in ast.walk(ast.parse(used_in)):
            if isinstance(node, ast.Attribute) and not alias:
                dotted = ast.unparse(node)
                found = sys.modules.get(dotted)
                if dotted.startswith(f"{name}.") and getattr(found, "__name__", "") == dotted:
                    self.imports.append(f"import {dotted}")

    def _add_value(self, name: str, value: Any) -> None:
        function = innermost_function(value)
        if function and function.__globals__ is self.namespace:
            return self.add_chunk(self._definition(name, value, function))
        named = value if hasattr(value, "__name__") else function
        module, original = getattr(named, "__module__", ""), getattr(named, "__name__", "")
        if module != "__main__" and getattr(sys.modules.get(module), original, None) is value:
            alias = "" if name == original else f" as {name}"
            return self.imports.append(f"from {module} import {original}{alias}")
        self.chunks.append(Chunk(f"{name} = {self._constant(value)}"))

    def _constant(self, value: Any) -> str:
        """An expression that rebuilds it."""
        for language in LANGUAGES:
            if found := language.as_source(value, self._constant):
                self.imports.append(f"import {found[0]}")
                return found[1]
        if type(value) in (bool, int, float, str, bytes, tuple, list, dict, set, types.NoneType):
            with contextlib.suppress(ValueError, SyntaxError):
                ast.literal_eval(repr(value))
                return repr(value)
        raise NoSource

    def _definition(self, name: str, value: Any, function: types.FunctionType) -> Chunk:
        code = function.__code__
        lines = linecache.getlines(code.co_filename)
        text = "".join(lines)
        try:
            statements = ast.parse(text).body
        except SyntaxError:
            raise NoSource from None
        if Path(code.co_filename).is_file() and "ipykernel_" not in code.co_filename:
            # The file may have been edited since it was imported.
            rebuilt = compile(text, code.co_filename, "exec", dont_inherit=True)
            if code not in code_objects(rebuilt):
                raise NoSource
        for node in statements:
            if not isinstance(node, _DEFINITIONS) or node.name != name:
                continue
            first = min(part.lineno for part in (node, *node.decorator_list))
            if first <= code.co_firstlineno <= (node.end_lineno or first):
                _require_as_written(node, value, function)
                self.files[code.co_filename] = text
                return Chunk("".join(lines[first - 1 : node.end_lineno]), code.co_filename, first)
        raise NoSource


def _require_as_written(node: Any, value: Any, function: types.FunctionType) -> None:
    """Running the definition again must give the object that the user holds."""
    if isinstance(node, ast.ClassDef):
        if not inspect.isclass(value):
            raise NoSource
        return
    changed_since = not node.decorator_list and (value is not function or vars(function))
    if changed_since or function.__closure__:
        raise NoSource
    for default, held in zip(node.args.defaults, function.__defaults__ or ()):
        if isinstance(default, ast.Name) and function.__globals__.get(default.id, held) is not held:
            raise NoSource
