"""Rebuilds a snapshot, inside the worker."""

import difflib
import importlib
import inspect
import linecache
import os
import pickle
import sys
import traceback
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from typing import Any

import torch

from workbench.candidates.snapshot import Snapshot
from workbench.errors import CouldNotRun
from workbench.tracebacks import describe, is_users_file

_frozen: dict[str, str] = {}
_libraries: list[Any] = []
_TORCH = f"{torch.__path__[0]}/"
_OWN_PATH = list(sys.path)
_OWN_MODULES = set(sys.modules)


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


sys.meta_path.insert(sys.meta_path.index(PathFinder), _FrozenFinder)


def _tracked_library(library: Any, *args: Any, **kwargs: Any) -> None:
    """Notes what the user's code registers with torch, which refuses to define an op twice."""
    _library_init(library, *args, **kwargs)
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    if is_users_file(next(name for name in files if not name.startswith(_TORCH))):
        _libraries.append(library)


_library_init = torch.library.Library.__init__
torch.library.Library.__init__ = _tracked_library  # type: ignore[method-assign, assignment]


def forget_user_code() -> None:
    """So that no job sees an earlier job's modules, or their state."""
    for name in sys.modules.keys() - _OWN_MODULES:
        spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
        if isinstance(getattr(spec, "loader", None), _FrozenLoader):
            del sys.modules[name]
    while _libraries:
        _libraries.pop()._destroy()
    for filename in _frozen:
        linecache.cache.pop(filename, None)
    _frozen.clear()
    sys.path[:] = _OWN_PATH
    importlib.invalidate_caches()


def load(snapshot: Snapshot) -> Any:
    # The user's folders come first, as in their own process; installed ones keep their order.
    new = [folder for folder in snapshot.search_path if folder not in sys.path]
    sys.path[:0] = new
    _frozen.update(snapshot.files)
    for filename, text in snapshot.files.items():
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    try:
        if snapshot.pickled is not None:
            return pickle.loads(snapshot.pickled)
        namespace = _run_chunks(snapshot)
    except (Exception, SystemExit) as error:
        raise CouldNotRun(f"{snapshot.name} does not load: {describe(error)}") from None
    if not callable(namespace.get(snapshot.name)):
        functions = [name for name, value in namespace.items() if inspect.isfunction(value)]
        close = difflib.get_close_matches(snapshot.name, functions, n=5, cutoff=0)
        mend = f"it has {', '.join(close)}" if close else "it defines none"
        raise CouldNotRun(f"{snapshot.path} has no function {snapshot.name!r}; {mend}")
    return namespace[snapshot.name]


def _run_chunks(snapshot: Snapshot) -> dict[str, Any]:
    module = types.ModuleType(snapshot.module)
    module.__package__ = snapshot.module.rpartition(".")[0]
    if snapshot.path:
        module.__file__ = snapshot.path
    sys.modules[module.__name__] = module
    for chunk in snapshot.chunks:
        text = "\n" * (chunk.line - 1) + chunk.text
        exec(compile(text, chunk.filename, "exec", dont_inherit=True), vars(module))
    return vars(module)
