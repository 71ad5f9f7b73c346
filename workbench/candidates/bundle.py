"""Makes a snapshot of source, a file or an object, with the user's modules that it imports."""

import ast
import contextlib
import os
import sys
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from workbench.candidates import pickling
from workbench.candidates.attributes import with_attributes
from workbench.candidates.dependencies import Dependencies
from workbench.candidates.snapshot import Chunk, Snapshot
from workbench.core.errors import CouldNotRun
from workbench.core.tracebacks import is_users_file


def _read_source(path: str) -> str:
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
                        files[path] = _read_source(path)
                        waiting.append((files[path], its_package))
    return files


def _search_path() -> tuple[str, ...]:
    folders = []
    for folder in sys.path:
        with contextlib.suppress(FileNotFoundError):  # It is relative to a deleted folder.
            folders.append(os.path.abspath(folder))
    return tuple(folders)


def _bundle(
    snapshot: Snapshot, text: str, roots: Sequence[str] = ()
) -> tuple[Snapshot, dict[str, str]]:
    """With the files that `text` imports, which are also returned by themselves."""
    folders = (*dict.fromkeys(roots), *_search_path())
    imported = imported_files(text, snapshot.package, folders)
    # A worker has installed packages of its own, and on a cluster they are not ours.
    users = tuple(folder for folder in folders if is_users_file(f"{folder}/"))
    return replace(snapshot, files=imported | snapshot.files, search_path=users), imported


def freeze_source(name: str, dependencies: Dependencies) -> Snapshot:
    chunks, namespace = dependencies.all_chunks(), dependencies.namespace
    module = f"{namespace.get('__package__') or ''}.__candidate__".lstrip(".")
    text, path = "\n".join(chunk.text for chunk in chunks), namespace.get("__file__")
    snapshot = Snapshot(name, chunks=chunks, files=dependencies.files, module=module, path=path)
    return with_attributes(*_bundle(snapshot, text), text, namespace)


def freeze_value(value: Any, name: str) -> Snapshot:
    pickler = pickling.ByValue()
    try:
        snapshot = Snapshot(name, pickled=pickler.dumps(value), files=pickler.files)
    except Exception as error:
        raise CouldNotRun(
            f"{name} cannot be sent to a worker ({type(error).__name__}: {error}); "
            "put it in a %%kernel cell, or in a file and pass 'file.py:function'"
        ) from None
    modules = (m for m in sorted(pickler.modules) if all(map(str.isidentifier, m.split("."))))
    imports = "".join(f"import {module}\n" for module in modules)
    return with_attributes(*_bundle(snapshot, imports), " ".join(pickler.strings))


def freeze_file(address: str) -> Snapshot:
    file, _, name = address.rpartition(":")
    if not name.isidentifier():
        raise CouldNotRun(f"name the function too, as '{address.rstrip(':')}:function'")
    try:
        path = Path(file).expanduser().resolve()
        text = _read_source(str(path))
    except OSError as error:
        raise CouldNotRun(f"cannot read {file}: {error.strerror}; check the path") from None
    except (SyntaxError, UnicodeDecodeError) as error:
        raise CouldNotRun(f"cannot read {file}: {error}; save it as UTF-8") from None
    root, module = path.parent, "__candidate__"
    while (root / "__init__.py").is_file() and root != root.parent:
        root, module = root.parent, f"{root.name}.{module}"
    file, chunks = str(path), (Chunk(text, str(path)),)
    snapshot = Snapshot(name, chunks=chunks, files={file: text}, module=module, path=file)
    return _bundle(snapshot, text, [str(root), str(path.parent)])[0]
