"""Pickles lambdas, closures and modules with their weights: to send them, or to compare them."""

import contextlib
import dis
import hashlib
import inspect
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from workbench.candidates.dependencies import code_objects, innermost_function
from workbench.candidates.languages import LANGUAGES
from workbench.core.tracebacks import is_users_file

# Histories and generated tests from the first release know these by their earlier names.
_MOVED = {
    "workbench.checking.subject:Chosen": "workbench.candidates.chosen:Chosen",
    "layerops.dispatch.limits:Limits": "layerops.dispatch.traits:KernelTraits",
    f"{__name__}:_rebuild_triton": "workbench.candidates.languages.triton:rebuild",
    f"{__name__}:_rebuild_compiled": "workbench.candidates.languages.python:rebuild",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        moved = _MOVED.get(f"{module}:{name}")
        return pkgutil.resolve_name(moved) if moved else super().find_class(module, name)


def loads(pickled: bytes) -> Any:
    return _Unpickler(io.BytesIO(pickled)).load()


def _imported_by(code: types.CodeType) -> Iterator[str]:
    """What a function imports when it is called. `from a import b` may mean the module `a.b`."""
    module = ""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME" and (module := step.argval):
            yield module
        elif step.opname == "IMPORT_FROM" and module:
            yield f"{module}.{step.argval}"


class ByValue(cloudpickle.Pickler):
    """Takes the user's code as it is in memory, and notes what that code depends on."""

    def __init__(self) -> None:
        self._file, self._undo = io.BytesIO(), contextlib.ExitStack()
        super().__init__(self._file)
        self.files: dict[str, str] = {}
        self.modules: set[str] = set()  # That the worker will import by name.
        self.strings: set[str] = set()  # The names and string constants in the code.

    def dumps(self, value: Any) -> bytes:
        with self._undo:
            self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its file.
            for code in code_objects(value):
                self.modules.update(_imported_by(code))
                self.strings.update(code.co_names, (c for c in code.co_consts if type(c) is str))
            # Later formats mark what has other references, so equal code would give other bytes.
            return marshal.loads, (marshal.dumps(value, 2),)
        for language in LANGUAGES:
            if reduced := language.reduce(value):
                return reduced
        if inspect.ismodule(value):
            self.modules.add(value.__name__)
        if inspect.isfunction(value):
            if is_users_file(filename := value.__code__.co_filename):
                self.files[filename] = "".join(linecache.getlines(filename))
            # Its globals lose `__name__`, or torch.compile would look for them in that module.
            kept = {name: value.__globals__.get(name) for name in ("__package__", "__file__")}
            self.globals_ref.setdefault(id(value.__globals__), kept)
        if inspect.isfunction(value) or inspect.isclass(value):
            self._take_by_value(sys.modules.get(value.__module__))
        return super().reducer_override(value)

    def _take_by_value(self, module: types.ModuleType | None) -> None:
        path = getattr(module, "__file__", None) or ""
        if not (module and path.endswith(".py") and is_users_file(path)):
            return
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._undo.callback(cloudpickle.unregister_pickle_by_value, module)


class _ByName(ByValue):
    """Takes whatever a module defines by its name. `left_out` is pickled as None."""

    def __init__(self, left_out: Any = None) -> None:
        super().__init__()
        self._left_out = left_out

    def _take_by_value(self, module: types.ModuleType | None) -> None:
        pass

    def reducer_override(self, value: Any) -> Any:
        if value is self._left_out:
            return type(None), ()
        if not inspect.isclass(value) and (inner := innermost_function(value)):
            module = sys.modules.get(inner.__module__)
            is_defined = module and vars(module).get(inner.__name__) is value
            if is_defined and value is not inner and getattr(module, "__spec__", None):
                return getattr, (module, inner.__name__)  # As a Triton kernel, or its autotuner.
        return super().reducer_override(value)


def dump_without(value: Any, left_out: Any) -> bytes:
    """For another fork of the template, which can import what this one can."""
    return _ByName(left_out).dumps(value)


def dump_attribute(value: Any) -> bytes:
    if inspect.isfunction(value) and value.__globals__.get("__name__") == "__main__":
        # `functools.wraps` may have named it as the function that it replaces. A copy has no name.
        original = value
        value = types.FunctionType(value.__code__, value.__globals__, closure=value.__closure__)
        value.__defaults__, value.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    return _ByName().dumps(value)


class _Contents(_ByName):
    """The same bytes for equal values. They cannot be unpickled."""

    def reducer_override(self, value: Any) -> Any:
        import torch

        if isinstance(value, types.CodeType):
            return tuple, ((value.co_code, value.co_consts, value.co_names),)
        if inspect.isclass(value) and value is not tuple:
            return tuple, ((value.__qualname__,),)
        if inspect.isfunction(value):  # What it reads from its module is an attribute by itself.
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return tuple, ((value.__code__, value.__defaults__, value.__kwdefaults__, cells),)
        if isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            return tuple, ((str(value.dtype), tuple(value.shape), data),)
        return super().reducer_override(value)


def are_alike(one: Any, other: Any) -> bool:
    first, second = _Contents(), _Contents()
    first.fast = second.fast = True  # Or it would matter which equal objects are the same one.
    try:
        return first.dumps(one) == second.dumps(other)
    except Exception:
        return one is other


class _Hasher(cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        """A tensor is added up where it lies: a model's weights are too many to copy."""
        torch = sys.modules.get("torch")
        if not (torch and isinstance(value, torch.Tensor)) or value.is_meta:
            return None
        data = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value.untyped_storage())
        whole = len(data) // 8 * 8
        total = data[:whole].view(torch.int64).sum().item(), data[whole:].tolist()
        # The version misses a write through `.data`, and the total misses a permutation.
        version = None if value.is_inference() else value._version
        return repr((value.dtype, value.shape, value.stride(), value.data_ptr(), version, total))


def fingerprint(value: Any) -> str:
    """It changes when `value` is changed in place. What cannot be pickled goes by its identity."""
    digest = hashlib.sha256()
    try:
        _Hasher(types.SimpleNamespace(write=digest.update)).dump(value)
    except Exception:
        digest.update(str(id(value)).encode())
    return digest.hexdigest()
