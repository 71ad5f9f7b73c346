"""Lets Numba code call libtorch's stable C interface (torch/csrc/stable/c/shim.h)."""

import ctypes
from typing import Any

import llvmlite.binding
import torch
from numba import types

library = ctypes.CDLL(torch._C.__file__)


def function(name: str, arity: int) -> Any:
    """A function of integers and pointers that returns zero on success.

    It is linked by name, not by address, so that code calling it can be cached on disk.
    """
    llvmlite.binding.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
    return types.ExternalFunction(name, types.int32(*[types.int64] * arity))
