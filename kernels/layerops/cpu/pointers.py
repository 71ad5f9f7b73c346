"""Raw addresses in Numba code, as plain integers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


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
