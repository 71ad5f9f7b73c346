"""Raw addresses in Numba code, as plain integers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

LINE = 64  # Bytes in a cache line.
_aligned_alloc = types.ExternalFunction("aligned_alloc", types.int64(types.int64, types.int64))
free = types.ExternalFunction("free", types.void(types.int64))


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
        stored = context.get_value_type(kind.instance_type)
        return builder.load(builder.inttoptr(args[0], stored.as_pointer()))

    return kind.instance_type(types.int64, kind), emit


@intrinsic
def write(typer: Any, address: Any, value: Any) -> Any:
    """Store one float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], ir.FloatType().as_pointer()))

    return types.void(types.int64, types.float32), emit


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
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), *map(word, (0, 3, 1))])


@intrinsic
def prefetch(typer: Any, address: Any) -> Any:
    return types.void(types.int64), lambda _, builder, __, args: emit_prefetch(builder, args[0])


@intrinsic
def call_kernel(typer: Any, address: Any, first: Any, end: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.intp_t] * 3)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit


@intrinsic
def copy_bytes(typer: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(*[types.int64] * 3), emit
