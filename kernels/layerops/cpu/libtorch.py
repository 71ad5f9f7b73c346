"""Lets Numba code call libtorch's stable C interface (torch/csrc/stable/c/shim.h).

`probe` tests what that code takes for granted about tensors, which torch does not promise.
"""

import ctypes
import os
from ctypes import byref, c_int32, c_int64, c_void_p
from typing import Any

import llvmlite.binding
import torch
from numba import types
from torch import Tensor

library = ctypes.CDLL(torch._C.__file__)
_MOST_WORDS = 64  # Of a TensorImpl, which has about 25.
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def function(name: str, arity: int) -> Any:
    """A function of integers and pointers that returns zero on success.

    It is linked by name, not by address, so that code calling it can be cached on disk.
    """
    llvmlite.binding.add_symbol(name, ctypes.cast(library[name], c_void_p).value)
    return types.ExternalFunction(name, types.int32(*[types.int64] * arity))


def dtype_code(dtype: torch.dtype) -> int:
    return library[str(dtype).replace("torch.", "aoti_torch_dtype_")]()


def _words(address: int, count: int) -> list[int]:
    """Up to the first bad address, which the operating system refuses where a load would crash."""
    reader, writer = os.pipe()
    words = []
    try:
        for index in range(count):
            os.write(writer, c_int64.from_address(address + 8 * index))
            words.append(c_int64.from_buffer_copy(os.read(reader, 8)).value)
    except OSError:
        pass
    finally:
        os.close(reader)
        os.close(writer)
    return words


def _is_one_pointer(tensor: Tensor) -> bool:
    """Whether a handle that torch itself makes points to `_cdata`, as the ones that we make do."""
    handles = torch._C._aoti
    capsule = handles.unsafe_alloc_void_ptr_from_tensor(tensor)
    try:
        return _words(_pointer_in(capsule, None), 1) == [tensor._cdata]
    finally:
        handles.alloc_tensor_by_stealing_from_void_ptr(capsule)


def _answers_agree(tensor: Tensor) -> bool:
    def ask(name: str, kind: type[c_int32] | type[c_int64] = c_int64) -> int:
        answer = kind()
        failed = library[f"aoti_torch_get_{name}"](byref(c_int64(tensor._cdata)), byref(answer))
        return -1 if failed else answer.value

    return (
        ask("device_type", c_int32) == library.aoti_torch_device_type_cpu()
        and ask("dtype", c_int32) == dtype_code(tensor.dtype)
        and ask("dim") == tensor.ndim
        and _words(ask("sizes"), tensor.ndim) == list(tensor.shape)
        and _words(ask("strides"), tensor.ndim) == list(tensor.stride())
        and ask("data_ptr") == tensor.data_ptr()
        and ask("storage_offset") == tensor.storage_offset()
        and ask("storage_size") == tensor.untyped_storage().nbytes()
    )


def _offsets_of_keys(tensor: Tensor) -> set[int]:
    keys = c_int64(torch._C._dispatch_keys(tensor).raw_repr()).value
    return {8 * at for at, word in enumerate(_words(tensor._cdata, _MOST_WORDS)) if word == keys}


def probe() -> int:
    """Where a TensorImpl holds its dispatch keys, in bytes. It raises if anything is amiss."""
    # The first call of an op may come in any mode.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        view = torch.empty(3, 5, 7, dtype=torch.float32, device="cpu")[1:, ::2, 2:]
        samples = [view, torch._neg_view(view), torch.empty(11, dtype=torch.int64, device="cpu")]
        # In this order: torch would crash on a handle of the wrong form.
        is_known = all(map(_is_one_pointer, samples)) and all(map(_answers_agree, samples))
        if is_known and (offsets := set.intersection(*map(_offsets_of_keys, samples))):
            return min(offsets)
    raise ImportError(
        f"torch {torch.__version__} lays out its tensors in a way that we cannot read"
    )
