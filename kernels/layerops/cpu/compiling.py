"""Compiles CPU kernels, through Numba's disk cache."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import register_jitable

from layerops.cpu.pointers import read
from layerops.cpu.vectors import FORMATS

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


class Variants:
    """A kernel for each pair of float formats, compiled on first use, in a table for native code.

    `define(first_format, second_format)` gives `kernel(first_row, end_row, address_of_arguments)`.
    """

    def __init__(self, name: str, define: Callable[[int, int], Callable[..., None]]) -> None:
        self._name, self._define = name, define
        self._addresses = np.zeros((len(FORMATS), len(FORMATS)), np.int64)
        self.table: int = self._addresses.ctypes.data

    def compile(self, first: torch.dtype, second: torch.dtype) -> None:
        formats = FORMATS[first], FORMATS[second]
        if not self._addresses[formats]:
            variant, signature = (
                f"_{self._name}{formats[0]}{formats[1]}",
                types.void(*[types.int64] * 3),
            )
            kernel = _compile(numba.cfunc, self._define(*formats), variant, signature)
            self._addresses[formats] = kernel.address


@register_jitable
def variant(table: int, first_format: int, second_format: int) -> int:
    """The kernel's address, or zero if it is not compiled yet."""
    return read(table + 8 * (3 * first_format + second_format), types.int64)


def compile_entry(function: Callable[..., bool], *parameters: Any) -> Callable[..., bool]:
    """`function` as a builtin, which skips Numba's overload lookup on every call."""
    signature = types.boolean(*parameters)
    return _compile(numba.njit, function, "", signature, nogil=True).get_overload(signature)
