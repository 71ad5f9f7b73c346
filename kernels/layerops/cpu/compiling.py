"""Compiles CPU kernels, through Numba's disk cache."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types

# The cache watches only a kernel's own file, so the shared code's digest goes into its name.
_SHARED = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_SHARED_DIGEST = hashlib.sha256(_SHARED).hexdigest()[:8]
_alive: list[Any] = []


def _compile(decorator: Any, function: Any, variant: str, signature: Any, **options: Any) -> Any:
    function.__qualname__ = f"{function.__name__}{variant}_{_SHARED_DIGEST}"
    try:
        compiled = decorator(signature, cache=True, error_model="numpy", **options)(function)
    except RuntimeError:  # Numba found no folder that it may write to.
        compiled = decorator(signature, error_model="numpy", **options)(function)
    _alive.append(compiled)
    return compiled


def compile_kernel(function: Callable[[int, int, int], None], variant: str) -> int:
    """The address of `function(first_row, end_row, address_of_arguments)`."""
    return _compile(numba.cfunc, function, variant, types.void(*[types.int64] * 3)).address


def compile_entry(function: Callable[..., bool], *parameters: Any) -> Callable[..., bool]:
    """`function` as a builtin, which skips Numba's overload lookup on every call."""
    signature = types.boolean(*parameters)
    return _compile(numba.njit, function, "", signature, nogil=True).get_overload(signature)
