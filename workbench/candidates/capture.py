"""Takes a snapshot of whatever the user gives as a candidate."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.candidates import cells, pickling
from workbench.candidates.attributes import with_attributes, words_of
from workbench.candidates.dependencies import Dependencies, NoSource, innermost_function
from workbench.candidates.local_files import imported_files, read_source
from workbench.candidates.snapshot import Chunk, Snapshot
from workbench.core.errors import CouldNotRun
from workbench.core.tracebacks import is_users_file

Candidate = Callable[..., Any] | str | Snapshot
PRODUCTION = "production"  # The public function, with its own choice of implementation.


def name_of(candidate: Any) -> str:
    if isinstance(candidate, Snapshot):
        return candidate.name
    if isinstance(candidate, str | os.PathLike):
        return str(candidate).rpartition(":")[2]
    return getattr(candidate, "__name__", type(candidate).__name__)


def freeze(candidate: Candidate) -> Snapshot:
    if isinstance(candidate, Snapshot):
        return candidate
    if isinstance(candidate, str | os.PathLike):
        text = str(candidate)
        if ":" in text or text.endswith(".py"):
            return _freeze_file(text)
        return cells.latest(text) or Snapshot(text, implementation=True)
    if not callable(candidate):
        raise CouldNotRun(
            f"a candidate is a callable, 'file.py:function' or an implementation's name, "
            f"not {type(candidate).__name__}"
        )
    function = innermost_function(candidate)
    name = getattr(function, "__name__", "")
    if function and function.__globals__.get(name) is candidate:
        path = function.__code__.co_filename
        if is_users_file(path):
            try:
                dependencies = Dependencies(function.__globals__)
                dependencies.add_name(name)
                return from_dependencies(name, dependencies)
            except NoSource:
                pass
    return freeze_value(candidate, name_of(candidate))


def from_dependencies(name: str, dependencies: Dependencies) -> Snapshot:
    chunks, search_path = dependencies.all_chunks(), _search_path()
    package = dependencies.namespace.get("__package__") or ""
    text = "\n".join(chunk.text for chunk in chunks)
    imported = imported_files(text, package, search_path)
    snapshot = Snapshot(
        name,
        chunks=chunks,
        files=imported | dependencies.files,
        search_path=_users_folders(search_path),
        module=f"{package}.__candidate__".lstrip("."),
        path=dependencies.namespace.get("__file__"),
    )
    return with_attributes(snapshot, imported, words_of(text), dependencies.namespace)


def freeze_value(value: Any, name: str) -> Snapshot:
    try:
        pickled, files, modules, words = pickling.dump(value)
    except Exception as error:
        raise CouldNotRun(
            f"{name} cannot be sent to a worker ({type(error).__name__}: {error}); "
            "put it in a %%kernel cell, or in a file and pass 'file.py:function'"
        ) from None
    imports = "".join(f"import {module}\n" for module in modules if _is_dotted(module))
    imported = imported_files(imports, "", search_path := _search_path())
    snapshot = Snapshot(
        name, pickled=pickled, files=imported | files, search_path=_users_folders(search_path)
    )
    return with_attributes(snapshot, imported, words)


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _freeze_file(address: str) -> Snapshot:
    file, _, name = address.rpartition(":")
    if not name.isidentifier():
        raise CouldNotRun(f"name the function too, as '{address.rstrip(':')}:function'")
    try:
        path = Path(file).expanduser().resolve()
        text = read_source(str(path))
    except OSError as error:
        raise CouldNotRun(f"cannot read {file}: {error.strerror}; check the path") from None
    except (SyntaxError, UnicodeDecodeError) as error:
        raise CouldNotRun(f"cannot read {file}: {error}; save it as UTF-8") from None
    root, packages = path.parent, list[str]()
    while (root / "__init__.py").is_file() and root != root.parent:
        root, packages = root.parent, [root.name, *packages]
    search_path = (*dict.fromkeys([str(root), str(path.parent)]), *_search_path())
    return Snapshot(
        name,
        chunks=(Chunk(text, str(path)),),
        files=imported_files(text, ".".join(packages), search_path) | {str(path): text},
        search_path=_users_folders(search_path),
        module=".".join([*packages, "__candidate__"]),
        path=str(path),
    )


def _users_folders(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """A worker has installed packages of its own, and on a cluster they are not ours."""
    return tuple(folder for folder in search_path if is_users_file(f"{folder}/"))


def _search_path() -> tuple[str, ...]:
    folders = []
    for folder in sys.path:
        with contextlib.suppress(FileNotFoundError):  # It is relative to a deleted folder.
            folders.append(os.path.abspath(folder))
    return tuple(folders)
