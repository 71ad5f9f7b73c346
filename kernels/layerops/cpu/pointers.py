"""Raw addresses in Numba code, as plain integers."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

LINE = 64  # Bytes in a cache line.
_aligned_alloc = types.ExternalFunction("aligned_alloc", types.int64(types.int64, types.int64))
free = types.ExternalFunction("free", types.void(types.int64))


def lowered(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a Numba intrinsic of these types from `emit(builder, *values)`, which writes its IR."""

    def define(emit: Callable[..., Any]) -> Any:
        def typed(*_: Any) -> Any:
            return result(*parameters), lambda _, builder, __, values: emit(builder, *values)

        return intrinsic(wraps(emit)(typed))

    return define


def pointer(builder: Any, address: Any, kind: Any = cgutils.int8_t, offset: int = 0) -> Any:
    return builder.inttoptr(builder.add(address, address.type(offset)), kind.as_pointer())


@intrinsic
def on_stack(typer: Any, value: Any) -> Any:
    """The address of a copy of `value`, good until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, args[0]), cgutils.intp_t)

    return types.int64(types.unliteral(value)), emit


@intrinsic
def read(typer: Any, address: Any, kind: Any) -> Any:
    """The value of Numba type `kind` at `address`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(pointer(builder, args[0], context.get_value_type(kind.instance_type)))

    return kind.instance_type(types.int64, kind), emit


@lowered(types.void, types.int64, types.float32)
def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, pointer(builder, address, ir.FloatType()))


@intrinsic(prefer_literal=True)
def stack_space(typer: Any, size: Any) -> Any:
    """The address of `size` bytes, good until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        space = cgutils.alloca_once(builder, cgutils.int8_t, size.literal_value)
        space.align = LINE
        return builder.ptrtoint(space, cgutils.intp_t)

    return types.int64(size), emit


@register_jitable
def heap_space(size: int) -> int:
    """The address of `size` bytes, which the caller must `free`."""
    address = _aligned_alloc(LINE, (size + LINE) & -LINE)
    if not address:
        raise MemoryError("no room for a kernel's working space")
    return address


def emit_prefetch(builder: Any, address: Any) -> None:
    """It never faults, so it may reach past the end of a tensor."""
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
    builder.call(function, [pointer(builder, address), *map(word, (0, 3, 1))])


prefetch = lowered(types.void, types.int64)(emit_prefetch)


@lowered(types.void, *[types.int64] * 4)
def call_kernel(builder: Any, address: Any, first: Any, end: Any, arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.intp_t] * 3)
    builder.call(pointer(builder, address, kind), (first, end, arguments))


@lowered(types.void, *[types.int64] * 3)
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(builder, pointer(builder, target), pointer(builder, source), count, 1)
