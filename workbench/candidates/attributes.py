"""Carries what a user has set on their own modules, as in `helper.SCALE = 2.0`, to the worker.

A worker imports those modules afresh. So a snapshot holds the attributes that its candidate can
reach, and the worker sets those that differ from a fresh import.
"""

import ast
import contextlib
import enum
import importlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from workbench.candidates import pickling
from workbench.candidates.dependencies import innermost_function
from workbench.candidates.loader import module_of
from workbench.candidates.snapshot import Attribute, Snapshot

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
Namespace = dict[str, Any]

# By module: its spec, which a reload replaces, and its file's text when we first met that spec.
_first_seen: dict[tuple[str, str], tuple[Any, str]] = {}


def _reachable(text: str, modules: Iterable[str]) -> set[str]:
    """The words of `text`, of each definition in `modules` that those words name, and so on."""
    bodies: dict[str, list[str]] = {}
    for source in modules:
        lines = source.splitlines()
        with contextlib.suppress(SyntaxError):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, _DEFINITIONS):
                    bodies.setdefault(node.name, []).extend(
                        lines[node.lineno - 1 : node.end_lineno]
                    )
    names: set[str] = set()
    while text:
        names.update(re.findall(r"\w+", text))
        text = " ".join(line for name in names & bodies.keys() for line in bodies.pop(name))
    return names


def _is_definition(name: str, value: Any, namespace: Namespace) -> bool:
    """Whether it is what the `def` or `class` of that qualified name made."""
    if inspect.isclass(value):
        return (value.__module__, value.__qualname__) == (namespace.get("__name__"), name)
    if isinstance(value, staticmethod | classmethod | property):
        value = value.fget if isinstance(value, property) else value.__func__
    home = value.__globals__ if inspect.isfunction(value) else namespace
    if home is not namespace and home.get("__name__") == "__main__":
        return False  # A notebook's wrapper, however it is named.
    function = innermost_function(value)
    return bool(function and function.__globals__ is namespace and function.__qualname__ == name)


def _settings(
    members: Namespace, namespace: Namespace, names: set[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for name, value in list(members.items()):
        if (name not in names and not prefix) or name.startswith("__"):
            continue
        if not _is_definition(prefix + name, value, namespace):
            # torch calls a `forward` that no source names.
            if name in names or (callable(value) and not name.startswith("_")):
                yield prefix + name, value
        elif inspect.isclass(value) and not issubclass(value, enum.Enum):
            yield from _settings(dict(vars(value)), namespace, names, f"{prefix}{name}.")


def _pickled(module: str, settings: Iterable[tuple[str, Any]]) -> Iterator[Attribute]:
    for name, value in settings:
        with contextlib.suppress(Exception):  # What cannot be pickled, as a lock, is no setting.
            yield Attribute(module, name, pickling.dump_attribute(value))


def with_attributes(
    snapshot: Snapshot, imported: Mapping[str, str], code: str, own: Namespace | None = None
) -> Snapshot:
    """In the user's process. `imported` are the files that it imports, and `code` is its text.

    `own` is the namespace of its source, of which the classes may have been changed too.
    """
    paths = replace(snapshot, files=dict(imported), path=None).module_paths()
    # A file has a name for each folder on the path that holds it, and any may have been imported.
    loaded = ((path, sys.modules.get(name)) for name, path in paths.items())
    modules = [(path, m) for path, m in loaded if m and vars(m).get("__file__") == path]
    names = _reachable(code, imported.values() if modules else ())
    defined = re.findall(r"^class (\w+)", snapshot.source or "", re.MULTILINE)
    classes = {name: own[name] for name in defined if name in own} if own else {}
    attributes, edited = [*_pickled("", _settings(classes, own or {}, names))], []
    for path, module in modules:
        key = module.__name__, path
        if key not in _first_seen or _first_seen[key][0] is not module.__spec__:
            _first_seen[key] = module.__spec__, imported[path]
        if (text := _first_seen[key][1]) != imported[path]:
            edited.append((path, text))
        attributes += _pickled(module.__name__, _settings(vars(module), vars(module), names))
    return replace(snapshot, attributes=tuple(attributes), as_imported=tuple(edited))


def _owner_of(attribute: Attribute, snapshot: Snapshot) -> tuple[Any, str]:
    *outer, name = attribute.name.split(".")
    module = importlib.import_module(attribute.module) if attribute.module else module_of(snapshot)
    return reduce(getattr, outer, module), name


def differing(snapshot: Snapshot) -> Snapshot:
    """In a worker: with only the attributes that this process's modules do not have as they are."""
    found = []
    for attribute in snapshot.attributes:
        with contextlib.suppress(Exception):  # It names what an edit has removed.
            (owner, name), held = _owner_of(attribute, snapshot), pickling.loads(attribute.pickled)
            if name not in vars(owner) or not pickling.are_alike(vars(owner)[name], held):
                found.append(attribute)
    return replace(snapshot, attributes=tuple(found))


def restore(snapshot: Snapshot) -> None:
    for attribute in snapshot.attributes:
        setattr(*_owner_of(attribute, snapshot), pickling.loads(attribute.pickled))
