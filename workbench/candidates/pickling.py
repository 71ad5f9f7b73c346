"""Pickles what has no standalone source: lambdas, closures, and modules with their weights."""

import contextlib
import dis
import importlib
import inspect
import io
import linecache
import marshal
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle

from workbench.candidates.dependencies import innermost_function
from workbench.core.tracebacks import is_users_file

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def _rebuild_triton(function: types.FunctionType, options: dict[str, Any]) -> Any:
    import triton

    return triton.jit(function, **options)


def _rebuild_compiled(function: types.FunctionType) -> Any:
    import torch

    return torch.compile(function)


def _reduce_storage(storage: Any) -> Any:
    """torch cannot unpickle an untyped storage, which fp8 and its other newer dtypes have."""
    import torch

    return torch.TypedStorage(wrap_storage=storage, dtype=torch.uint8, _internal=True).__reduce__()


def _imported_by(code: types.CodeType) -> Iterator[str]:
    """What a function imports when it is called. `from a import b` may mean the module `a.b`."""
    module = ""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME" and (module := step.argval):
            yield module
        elif step.opname == "IMPORT_FROM" and module:
            yield f"{module}.{step.argval}"
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _imported_by(constant)


def _words_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _words_in(constant)
        elif isinstance(constant, str):
            yield constant


class _Pickler(cloudpickle.Pickler):
    """Takes the user's code by value, as it is in memory, and notes the text it came from."""

    def __init__(self, file: io.BytesIO, undo: contextlib.ExitStack | None) -> None:
        """With no `undo`, whatever can be imported is taken by its name."""
        super().__init__(file)
        self.files: dict[str, str] = {}
        self.modules: set[str] = set()  # That the worker will import by name.
        self.words: set[str] = set()  # The names and strings in its code.
        self._undo = undo

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its file.
            self.modules.update(_imported_by(value))
            self.words.update(_words_in(value))
            # Later formats mark what has other references, so equal code would give other bytes.
            return marshal.loads, (marshal.dumps(value, 2),)
        if inspect.ismodule(value) and type(value) is not types.ModuleType:  # As `torch.ops` is.
            return importlib.import_module, (value.__name__,)
        if inspect.ismodule(value):
            self.modules.add(value.__name__)
        if type(value) is getattr(sys.modules.get("torch"), "UntypedStorage", None):
            return _reduce_storage(value)
        if type(value).__name__ == "JITFunction":  # It holds a lock, and needs its source.
            options = {name: getattr(value, name) for name in _JIT_OPTIONS}
            if is_users_file(value.fn.__code__.co_filename):
                return _rebuild_triton, (value.fn, options)
            return getattr, (sys.modules[value.__module__], value.__name__)
        if inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable"):
            return _rebuild_compiled, (value._torchdynamo_orig_callable,)
        if inspect.isfunction(value) and is_users_file(filename := value.__code__.co_filename):
            self.files[filename] = "".join(linecache.getlines(filename))
        if inspect.isfunction(value):
            # Its globals lose `__name__`, or torch.compile would look for them in that module.
            place = {name: value.__globals__.get(name) for name in ("__package__", "__file__")}
            self.globals_ref.setdefault(id(value.__globals__), place)
        if inspect.isfunction(value) or inspect.isclass(value):
            self._take_by_value(sys.modules.get(value.__module__))
        return super().reducer_override(value)

    def _take_by_value(self, module: types.ModuleType | None) -> None:
        path = getattr(module, "__file__", None) or ""
        if not (self._undo and module and path.endswith(".py") and is_users_file(path)):
            return
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._undo.callback(cloudpickle.unregister_pickle_by_value, module)


class Pickled(NamedTuple):
    data: bytes
    files: dict[str, str]
    modules: list[str]
    words: set[str]


def dump(value: Any) -> Pickled:
    file = io.BytesIO()
    with contextlib.ExitStack() as undo:
        pickler = _Pickler(file, undo)
        pickler.dump(value)
    return Pickled(file.getvalue(), pickler.files, sorted(pickler.modules), pickler.words)


class _ByName(_Pickler):
    """Takes whatever a module defines by its name. None stands for `left_out`."""

    def __init__(self, file: io.BytesIO, left_out: Any = None) -> None:
        super().__init__(file, None)
        self._left_out = left_out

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
    _ByName(file := io.BytesIO(), left_out).dump(value)
    return file.getvalue()


def dump_attribute(value: Any) -> bytes:
    if inspect.isfunction(value) and value.__globals__.get("__name__") == "__main__":
        # `functools.wraps` may have named it as the function that it replaces. A copy has no name.
        original = value
        value = types.FunctionType(value.__code__, value.__globals__, closure=value.__closure__)
        value.__defaults__, value.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    return dump_without(value, None)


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
    files = io.BytesIO(), io.BytesIO()
    try:
        for file, value in zip(files, (one, other)):
            pickler = _Contents(file)
            pickler.fast = True  # Or it would matter which equal objects are the same one.
            pickler.dump(value)
    except Exception:
        return one is other
    return files[0].getvalue() == files[1].getvalue()
