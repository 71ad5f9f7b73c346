"""Python, with PyTorch and Numba."""

import importlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

NAME = "Python"
# Of functools.wraps and torch.compile, of Numba, and of torch.library.
FUNCTION_ATTRIBUTES: tuple[str, ...] = ("__wrapped__", "py_func", "_init_fn")


def needs_launcher(value: Any) -> bool:
    return False


def _is_torch(value: Any, kind: str) -> bool:
    return type(value) is getattr(sys.modules.get("torch"), kind, None)


def as_source(value: Any, nested: Callable[[Any], str]) -> tuple[str, str] | None:
    return ("torch", str(value)) if _is_torch(value, "dtype") else None


def rebuild(function: types.FunctionType) -> Any:
    import torch

    return torch.compile(function)


def reduce(value: Any) -> Any:
    if inspect.ismodule(value) and type(value) is not types.ModuleType:  # As `torch.ops` is.
        return importlib.import_module, (value.__name__,)
    if inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable"):
        return rebuild, (value._torchdynamo_orig_callable,)
    if _is_torch(value, "UntypedStorage"):  # fp8 tensors have one, and torch cannot unpickle it.
        import torch

        typed = torch.TypedStorage(wrap_storage=value, dtype=torch.uint8, _internal=True)
        return typed.__reduce__()
    return None
