"""Rebuilds a snapshot, inside the worker."""

import difflib
import importlib
import inspect
import linecache
import os
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from typing import Any

import cloudpickle

from workbench.candidates import pickling
from workbench.candidates.snapshot import Snapshot
from workbench.core.errors import CouldNotRun
from workbench.core.tracebacks import describe, is_users_file

_frozen: dict[str, str] = {}
_modules: dict[Any, types.ModuleType] = {}  # A file that two snapshots name runs once.
_loaded: list[str] = []


class _FrozenLoader(SourceFileLoader):
    """Runs a module as it was when submitted. Bytecode on disk can miss a quick edit."""

    def get_code(self, fullname: str) -> types.CodeType:
        is_known = self.path in _frozen or not self.path
        text = _frozen.get(self.path, "") if is_known else self.get_source(fullname) or ""
        return compile(text, self.path, "exec", dont_inherit=True)


class _FrozenFinder:
    """Finds what was frozen even if it is not on this disk, as on a cluster's node."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        stems = [os.path.join(folder, name.rpartition(".")[2]) for folder in path or sys.path]
        for file in (stem + end for stem in stems for end in ("/__init__.py", ".py")):
            if file in _frozen:
                return spec_from_file_location(name, file, loader=_FrozenLoader(name, file))
        spec = PathFinder.find_spec(name, path)
        if spec and type(spec.loader) is SourceFileLoader and is_users_file(spec.origin or ""):
            spec.loader = _FrozenLoader(name, spec.origin or "")
        if spec is None and (
            folders := [stem for stem in stems if any(f.startswith(f"{stem}/") for f in _frozen)]
        ):  # A package with no __init__.py.
            spec = ModuleSpec(name, _FrozenLoader(name, ""), is_package=True)
            spec.submodule_search_locations = folders
        return spec


def has_loaded() -> bool:
    """Whether any of a user's code has run in this process."""
    return bool(_loaded)


def make_importable(snapshot: Snapshot) -> None:
    """Its modules, where no other has the name."""
    if _FrozenFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _FrozenFinder)
        importlib.invalidate_caches()
    sys.path += [folder for folder in snapshot.search_path if folder not in sys.path]
    for filename, text in snapshot.files.items():
        if _frozen.setdefault(filename, text) == text:
            linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)


def prefer_modules(snapshot: Snapshot) -> None:
    """The user's folders come first, as in their own process. So do this snapshot's modules."""
    make_importable(snapshot)
    own = snapshot.search_path
    sys.path[:] = [*own, *(folder for folder in sys.path if folder not in own)]
    for name, path in snapshot.module_paths().items():
        held = getattr(sys.modules.get(name), "__file__", None)
        if held and held != path and is_users_file(held):
            del sys.modules[name]


def load(snapshot: Snapshot) -> Any:
    _loaded.append(snapshot.name)
    prefer_modules(snapshot)
    sys.argv = [snapshot.path or ""]
    try:
        if snapshot.pickled is not None:
            return pickling.loads(snapshot.pickled)
        namespace = vars(module_of(snapshot))
    except (Exception, SystemExit) as error:
        raise CouldNotRun(f"{snapshot.name} does not load: {describe(error)}") from None
    if not callable(namespace.get(snapshot.name)):
        functions = [name for name, value in namespace.items() if inspect.isfunction(value)]
        close = difflib.get_close_matches(snapshot.name, functions, n=5, cutoff=0)
        fix = f"it has {', '.join(close)}" if close else "it defines none"
        raise CouldNotRun(f"{snapshot.path} has no function {snapshot.name!r}; {fix}")
    return namespace[snapshot.name]


def module_of(snapshot: Snapshot) -> types.ModuleType:
    """A new module in which its chunks have run."""
    if (key := (snapshot.module, snapshot.chunks)) in _modules:
        return _modules[key]
    module = types.ModuleType(snapshot.module + "_" * len(_modules))
    module.__package__ = snapshot.package
    if snapshot.path:
        module.__file__ = snapshot.path
    sys.modules[module.__name__] = module
    cloudpickle.register_pickle_by_value(module)  # No other process can import it.
    for chunk in snapshot.chunks:
        text = "\n" * (chunk.line - 1) + chunk.text
        exec(compile(text, chunk.filename, "exec", dont_inherit=True), vars(module))
    return _modules.setdefault(key, module)
