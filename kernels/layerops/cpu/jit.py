"""Compiles CPU kernels, through Numba's disk cache."""

import hashlib
import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import register_jitable
from torch import Tensor
from torch.utils._pytree import tree_map_only

from layerops.cpu.cache import cache_for
from layerops.cpu.features import CONVERTS_FLOAT16
from layerops.cpu.forks import load_lock
from layerops.cpu.pointers import read
from layerops.cpu.vectors import FORMATS
from layerops.logs import building
from layerops.memory import PLAIN_KEYS

# The cache watches only a kernel's own file, so the shared code's digest goes into its name.
_SHARED = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
# So does the build of torch, whose layout of a tensor is compiled in.
_TORCH = f"{torch.__version__} {torch.version.git_version} {PLAIN_KEYS}".encode()
_SHARED_DIGEST = hashlib.sha256(_SHARED + _TORCH).hexdigest()[:8]
_FORMAT_COUNT = len(FORMATS)
_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}
_alive: list[Any] = []
_OPTIONS = {"error_model": "numpy"}
_as_kernel = partial(CFunc, sig=((types.int64,) * 3, types.void), locals={}, options=_OPTIONS)
# Inlined before types are inferred, so that a format stays a constant inside it. Leaving that to
# LLVM compiles sooner, but makes attention 6% slower.
inlined = numba.njit(inline="always")


def _cached(make: Callable[..., Any], function: Any, variant: str = "") -> Any:
    """`make(function)`, not compiled yet, with our cache in the place of Numba's."""
    function.__qualname__ = f"{function.__name__}{variant}_{_SHARED_DIGEST}"
    compiled = make(function)
    compiled._cache = cache_for(function)
    _alive.append(compiled)
    return compiled


class Variants:
    """A kernel for each pair of float formats, compiled on first use, in a table for native code.

    `define(first_format, second_format)` gives `kernel(first_row, end_row, address_of_arguments)`.
    """

    def __init__(self, name: str, define: Callable[[int, int], Callable[..., None]]) -> None:
        self._name, self._define = name, define
        self._slots = np.zeros(_FORMAT_COUNT**2, np.int64)
        self.table: int = self._slots.ctypes.data

    def run(self, attempt: Callable[..., Any], first: Tensor, second: Tensor, *args: Any) -> Any:
        """`attempt(*args)` on valid arguments, compiled for these dtypes. It may copy them."""
        if not CONVERTS_FLOAT16 and torch.float16 in (first.dtype, second.dtype):
            wide = tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, args)
            result = self.run(attempt, first.float(), second.float(), *wide)
            return tree_map_only(Tensor, lambda tensor: tensor.to(first.dtype), result)
        formats = FORMATS[first.dtype], FORMATS[second.dtype]
        if not self._slots[slot := _slot(*formats)]:
            with building(), load_lock:
                kernel = _cached(_as_kernel, self._define(*formats), f"_{self._name}{slot}")
                kernel.compile()
            self._slots[slot] = kernel.address
        if (result := attempt(*args)) is None:
            result = attempt(*(_contiguous(a) if isinstance(a, Tensor) else a for a in args))
        assert result is not None
        return result


def _contiguous(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also fixes the stride of a dimension of size one."""
    tensor = tensor.contiguous()
    return tensor.as_strided([tensor.numel()], [1]).view(tensor.shape)


@register_jitable
def _slot(first_format: int, second_format: int) -> int:
    return _FORMAT_COUNT * first_format + second_format


@register_jitable
def variant(table: int, first_format: int, second_format: int) -> int:
    """The kernel's address, or zero if it is not compiled yet."""
    return read(table + 8 * _slot(first_format, second_format), types.int64)


def compile_entry(function: Callable[..., bool]) -> Callable[..., bool]:
    """`function` as a builtin, for its annotated types. That skips Numba's lookup on every call."""
    parameters = inspect.signature(function).parameters.values()
    signature = types.boolean(*(_TYPES[each.annotation] for each in parameters))
    return _cached(numba.njit(nogil=True, **_OPTIONS), function).compile(signature)
