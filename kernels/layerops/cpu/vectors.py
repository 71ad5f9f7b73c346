"""A Numba type for 32 float32 lanes, loaded from and stored to any float format.

Numba has no half floats on the CPU, and its loops vectorise only when LLVM feels like it. These
intrinsics emit vector instructions directly; LLVM splits them to fit the machine's registers.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from layerops.cpu.pointers import lowered

LANES = 32
FLOAT32, FLOAT16, BFLOAT16 = range(3)
INT8 = -1  # It can only be loaded.
FORMATS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
ITEMSIZES = tuple(dtype.itemsize for dtype in FORMATS)

_I32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(_I32, LANES)
_PAIRS = ir.VectorType(_I32, LANES // 2)
_IN_MEMORY = {FLOAT32: _FLOATS, FLOAT16: ir.VectorType(ir.HalfType(), LANES), BFLOAT16: _PAIRS}
_IN_MEMORY[INT8] = ir.VectorType(cgutils.int8_t, LANES)

# Two bfloat16s share a word, and a shift or a mask upcasts each. So lanes loaded beside bfloat16
# data hold the even elements and then the odd ones, which saves a shuffle in and out.
_EVEN_THEN_ODD = [*range(0, LANES, 2), *range(1, LANES, 2)]
_INTERLEAVED = [_EVEN_THEN_ODD.index(lane) for lane in range(LANES)]


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


vector = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(list(lanes)))


def joined(builder: Any, parts: list[Any]) -> Any:
    """Vectors of one length, a power of two of them, end to end."""
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [shuffle(builder, *pair, lanes) for pair in zip(parts[::2], parts[1::2])]
    return parts[0]


def _spread(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_FLOATS(None), scalar, _I32(0))
    return shuffle(builder, first, first, [0] * LANES)


def _halves(builder: Any, value: Any) -> list[Any]:
    half = value.type.count // 2
    return [shuffle(builder, value, value, range(at, at + half)) for at in (0, half)]


def _upcast(builder: Any, stored: Any, format: int) -> Any:
    if format == BFLOAT16:
        even, odd = builder.shl(stored, _PAIRS(16)), builder.and_(stored, _PAIRS(-0x10000))
        return builder.bitcast(shuffle(builder, even, odd, range(LANES)), _FLOATS)
    if format == INT8:
        return builder.sitofp(stored, _FLOATS)
    return builder.fpext(stored, _FLOATS) if format == FLOAT16 else stored


def _downcast(builder: Any, value: Any, format: int) -> Any:
    if format == BFLOAT16:
        # Round to nearest, ties to even. A NaN survives because its low bits are clear: see `load`.
        bits = builder.bitcast(value, _WORDS)
        is_odd = builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1))
        even, odd = _halves(builder, builder.add(builder.add(bits, _WORDS(0x7FFF)), is_odd))
        return builder.or_(builder.lshr(even, _PAIRS(16)), builder.and_(odd, _PAIRS(-0x10000)))
    return builder.fptrunc(value, _IN_MEMORY[format]) if format == FLOAT16 else value


def _access(
    builder: Any, format: int, address: Any, index: Any, count: Any, stored: Any = None
) -> Any:
    """Read, or write `stored`. A part of a vector goes through the stack, to stay in bounds."""
    itemsize = 1 if format == INT8 else ITEMSIZES[format]
    kind = _IN_MEMORY[format]
    base = builder.inttoptr(address, cgutils.voidptr_t)
    pointer = builder.gep(base, [builder.mul(index, index.type(itemsize))])
    pointer = builder.bitcast(pointer, kind.as_pointer())
    if count is None:
        if stored is None:
            return builder.load(pointer, align=1)
        return builder.store(stored, pointer, align=1)
    spare = cgutils.alloca_once(builder, kind)
    builder.store(kind(None) if stored is None else stored, spare)
    destination, source = (spare, pointer) if stored is None else (pointer, spare)
    cgutils.raw_memcpy(builder, destination, source, count, itemsize)
    return builder.load(spare)


@intrinsic(prefer_literal=True)
def load(typer: Any, format: Any, beside: Any, address: Any, index: Any, count: Any) -> Any:
    """Elements from `index` on: all lanes if `count` is None, else `count` and then zeros.

    `beside` is the format of the kernel's output, which sets the order of the lanes.
    """
    source, order = format.literal_value, beside.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        part = None if count == types.none else args[4]
        value = _upcast(builder, _access(builder, source, args[2], args[3], part), source)
        if source != BFLOAT16 and order == BFLOAT16:
            is_nan = builder.fcmp_unordered("uno", value, value)
            value = builder.select(is_nan, _FLOATS(float("nan")), value)
            return shuffle(builder, value, value, _EVEN_THEN_ODD)
        if source == BFLOAT16 and order != BFLOAT16:
            return shuffle(builder, value, value, _INTERLEAVED)
        return value

    return vector(format, beside, types.int64, types.int64, count), emit


@intrinsic(prefer_literal=True)
def store(typer: Any, format: Any, address: Any, index: Any, count: Any, value: Any) -> Any:
    """Round and write all lanes if `count` is None, else the first `count` elements."""
    target = format.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        part = None if count == types.none else args[3]
        _access(builder, target, args[1], args[2], part, _downcast(builder, args[4], target))

    return types.void(format, types.int64, types.int64, count, vector), emit


splat = lowered(vector, types.float32)(_spread)


def _over_lanes(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @lowered(types.float32, vector)
    def apply(builder: Any, lanes: Any) -> Any:
        while lanes.type.count > 1:
            lanes = combine(builder, *_halves(builder, lanes))
        return builder.extract_element(lanes, _I32(0))

    return apply


def _larger(builder: Any, value: Any, bound: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", bound, value), bound, value)


total = _over_lanes(lambda builder, low, high: builder.fadd(low, high))
largest = _over_lanes(_larger)


def _of_two(emit_lanes: Callable[[Any, Any, Any], Any]) -> Any:
    """An intrinsic of two vectors. A number stands for a vector of it."""

    @intrinsic
    def apply(typer: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            lanes = (a if a.type == _FLOATS else _spread(builder, a) for a in args)
            return emit_lanes(builder, *lanes)

        return vector(*(each if each == vector else types.float32 for each in (left, right))), emit

    return apply


def _define_operator(operators: tuple[Callable[..., Any], ...], instruction: str) -> None:
    apply = _of_two(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    def implement(left, right):  # type: ignore[no-untyped-def]  # Numba matches it to the lambda
        return (lambda left, right: apply(left, right)) if vector in (left, right) else None

    for each in operators:
        overload(each)(implement)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub,), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv,), "fdiv")

# at_most(value, bound) and at_least(value, bound) keep a NaN.
at_most = _of_two(lambda b, value, bound: b.select(b.fcmp_ordered("<", bound, value), bound, value))
at_least = _of_two(_larger)
# The first times 2 to the power of the low bits of the second, less 127.
scaled_by_low_bits = _of_two(
    lambda b, value, bits: b.fmul(
        value, b.bitcast(b.shl(b.bitcast(bits, _WORDS), _WORDS(23)), _FLOATS)
    )
)


def _pair_shuffle(lanes_for: Callable[[int], list[int]]) -> Any:
    @intrinsic(prefer_literal=True)
    def apply(typer: Any, format: Any, first: Any, second: Any) -> Any:
        lanes = lanes_for(format.literal_value)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            halves = [
                shuffle(builder, args[1], args[2], part) for part in (lanes[:LANES], lanes[LANES:])
            ]
            return context.make_tuple(builder, signature.return_type, halves)

        return types.UniTuple(vector, 2)(format, vector, vector), emit

    return apply


def _unzipping(format: int) -> list[int]:
    order = _INTERLEAVED if format == BFLOAT16 else list(range(LANES))
    lane_of_element = [*order, *(LANES + lane for lane in order)]
    return lane_of_element[0::2] + lane_of_element[1::2]


# unzip(format, first, second): the even and the odd elements of two loads, each in plain order.
unzip = _pair_shuffle(_unzipping)
rezip = _pair_shuffle(lambda format: [_unzipping(format).index(at) for at in range(2 * LANES)])
