"""The operations of Triton's IR builder that touch no memory, computed instead of recorded."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench.fakegpu.triton import assembly, conversions, functions, products
from workbench.fakegpu.triton.launch import Launch
from workbench.fakegpu.triton.values import (
    TYPES,
    Array,
    Block,
    Pointer,
    Value,
    either,
    element_of,
    is_float,
    only_where,
    undefined_in,
    unsigned,
)

_CONSTANTS = {"fp16": "half", "bf16": "bf16", "fp32": "float", "fp64": "double"}
_CONSTANTS |= {f"{sign}{name}": name for name in TYPES if "int" in name for sign in ("", "u")}
_NO_EFFECT = {
    *("create_barrier", "get_cache_policy", "get_loc", "set_loc", "get_void_ty"),
    *("get_insertion_point", "restore_insertion_point"),
    *("create_grid_dependency_wait", "create_grid_dependency_launch_dependents"),
}


def constant(kind: np.dtype[Any], number: Any) -> Value:
    if is_float(kind) or kind.kind == "b":
        return Value(np.array([number]).astype(kind))
    return Value(np.array([int(number) % 2 ** (8 * kind.itemsize)], f"u{kind.itemsize}").view(kind))


def _apply(function: Callable[..., Array], *operands: Value) -> Value:
    data = function(*(operand.data for operand in operands))
    return Value(data, operands[0].shape, undefined_in(*operands))


def _converted(value: Value, data: Array, pointee: Any = None) -> Value:
    """By a cast between integers, or one that keeps the bits."""
    region = None if pointee is None else value.region
    if data.itemsize == value.data.itemsize:
        return Value(data, value.shape, value.undefined, pointee, region, value.overflowed)
    return Value(data, value.shape, undefined_in(value), pointee, region)


class Arithmetic:
    """The methods' names and arguments are Triton's."""

    launch: Launch

    def __getattr__(self, name: str) -> Any:
        short = name.partition("_")[2]
        if short in functions.ELEMENTWISE:
            method: Any = partial(_apply, functions.elementwise(short, self.launch.lowering))
        elif name.endswith("_ty") and short[:-3] in TYPES:
            method = partial(TYPES.get, short[:-3])
        elif short in _CONSTANTS:
            method = partial(constant, TYPES[_CONSTANTS[short]])
        elif name in _NO_EFFECT:
            method = lambda *args: None  # noqa: E731
        elif name.startswith("__"):
            raise AttributeError(name)
        else:
            self.launch.cannot_emulate(short.removesuffix("_ty").replace("_", " ") or name)
        setattr(self, name, method)
        return method

    def get_ptr_ty(self, pointee: Any, space: Any) -> Pointer:
        return Pointer(pointee)

    def get_block_ty(self, element: Any, shape: Sequence[Any]) -> Block:
        return Block(element, tuple(map(int, shape)))

    def get_null_value(self, kind: Any) -> Value:
        return constant(kind, 0)

    def get_all_ones_value(self, kind: Any) -> Value:
        return constant(kind, -1)

    def create_get_program_id(self, axis: int) -> Value:
        return Value(self.launch.coordinates(self.launch.programs)[axis].astype(np.int32))

    def create_get_num_programs(self, axis: int) -> Value:
        return constant(TYPES["int32"], self.launch.grid[axis])

    def create_make_range(self, kind: Block, start: int, end: int) -> Value:
        self.launch.make_room_for(kind.shape)
        return Value(np.arange(start, end, dtype=np.int32)[None], kind.shape)

    def create_splat(self, kind: Block, value: Value) -> Value:
        self.launch.make_room_for(kind.shape)
        return value.rearranged(kind.shape, lambda data: data.reshape(-1, *[1] * len(kind.shape)))

    def create_unsplat(self, value: Value) -> Value:
        return value.rearranged((), lambda data: data.reshape(-1))

    def create_broadcast(self, value: Value, shape: Sequence[Any]) -> Value:
        self.launch.make_room_for(sizes := tuple(map(int, shape)))
        return value.rearranged(sizes, lambda data: data)

    def create_expand_dims(self, value: Value, axis: int) -> Value:
        shape = (*value.shape[:axis], 1, *value.shape[axis:])
        return value.rearranged(shape, lambda data: np.expand_dims(data, axis + 1))

    def create_reshape(self, value: Value, shape: Sequence[Any], can_reorder: bool) -> Value:
        sizes = tuple(map(int, shape))
        return value.rearranged(sizes, lambda data: value.full(data).reshape(-1, *sizes))

    def create_trans(self, value: Value, order: Sequence[Any]) -> Value:
        axes = [int(axis) for axis in order]
        shape = tuple(value.shape[axis] for axis in axes)
        return value.rearranged(shape, lambda data: data.transpose(0, *(a + 1 for a in axes)))

    def create_split(self, value: Value) -> list[Value]:
        return [
            value.rearranged(value.shape[:-1], lambda data, at=at: data[..., at]) for at in (0, -1)
        ]

    def create_join(self, left: Value, right: Value) -> Value:
        rank = len(left.shape)
        is_left = Value(np.array([True, False]).reshape(*[1] * (rank + 1), 2), (*left.shape, 2))
        return self.create_select(
            is_left, *(self.create_expand_dims(v, rank) for v in (left, right))
        )

    def create_cat(self, left: Value, right: Value) -> Value:
        pairs = self.create_trans(self.create_join(left, right), (1, 0))
        return self.create_reshape(pairs, [2 * left.shape[0]], True)

    def create_gather(self, source: Value, index: Value, axis: int) -> Value:
        size = source.shape[axis]
        places = index.full().astype(np.int64) % size
        taken = source.rearranged(
            index.shape, lambda data: np.take_along_axis(source.full(data), places, axis + 1)
        )
        taken.undefined = undefined_in(taken, index)
        return self._unless((index.data < 0) | (index.data >= size), "an index out of range", taken)

    def create_histogram(self, value: Value, bins: int, mask: Value | None = None) -> Value:
        counted = value.full()[:, :, None] == np.arange(bins)
        lanes = value.undefined_lanes()
        if mask:
            counted, lanes = counted & mask.data[:, :, None], lanes & mask.data
        undefined = only_where(undefined_in(value), np.asarray(lanes.any(1, keepdims=True)))
        return Value(counted.sum(1, dtype=np.int32), (bins,), undefined)

    def create_select(self, condition: Value, yes: Value, no: Value) -> Value:
        chosen = np.where(condition.data, yes.data, no.data)
        undefined = undefined_in(condition, yes, no)
        if undefined:
            lanes = np.where(condition.data, yes.undefined_lanes(), no.undefined_lanes())
            undefined = only_where(undefined, lanes | condition.undefined_lanes())
        region = yes.region if yes.region is no.region else None
        return Value(chosen, condition.shape or yes.shape, undefined, yes.pointee, region)

    def _absorbing(self, name: str, absorbs: int, left: Value, right: Value) -> Value:
        """As 0 & x, which is defined whatever x is."""
        result = _apply(functions.ELEMENTWISE[name], left, right)
        if result.undefined:
            decider = constant(left.data.dtype, absorbs).data[0]
            decided = [(side.data == decider) & ~side.undefined_lanes() for side in (left, right)]
            lanes = result.undefined.lanes & ~(decided[0] | decided[1])
            result.undefined = only_where(result.undefined, lanes)
        return result

    def create_and(self, left: Value, right: Value) -> Value:
        return self._absorbing("and", 0, left, right)

    def create_or(self, left: Value, right: Value) -> Value:
        return self._absorbing("or", -1, left, right)

    def create_mul(self, left: Value, right: Value) -> Value:
        return self._absorbing("mul", 0, left, right)

    def _unless(self, lanes: Array, why: str, result: Value) -> Value:
        if lanes.any():
            new = self.launch.undefined(lanes & ~result.undefined_lanes(), why)
            result.undefined = either(result.undefined, new)
        return result

    def _divide(self, name: str, left: Value, right: Value) -> Value:
        result = _apply(functions.ELEMENTWISE[name], left, right)
        if name in ("sdiv", "srem") and (by_minus_one := right.data == -1).any():
            overflows = by_minus_one & (left.data == np.iinfo(left.data.dtype).min)
            self._unless(overflows, "a division of the least integer by -1", result)
        return self._unless(right.data == 0, "a division by zero", result)

    def _shift(self, name: str, value: Value, amount: Value) -> Value:
        """NVIDIA clamps a large amount, AMD masks it, and a constant one is poison to LLVM."""
        width = 1 if value.data.dtype == bool else 8 * value.data.itemsize
        why = f"a shift of {width} bits by less than 0 or more than {width - 1}"
        result = _apply(functions.ELEMENTWISE[name], value, amount)
        return self._unless(unsigned(amount.data) >= width, why, result)

    def create_shl(self, value: Value, amount: Value) -> Value:
        return self._shift("shl", value, amount)

    def create_ashr(self, value: Value, amount: Value) -> Value:
        return self._shift("ashr", value, amount)

    def create_lshr(self, value: Value, amount: Value) -> Value:
        return self._shift("lshr", value, amount)

    def create_sdiv(self, left: Value, right: Value) -> Value:
        return self._divide("sdiv", left, right)

    def create_udiv(self, left: Value, right: Value) -> Value:
        return self._divide("udiv", left, right)

    def create_srem(self, left: Value, right: Value) -> Value:
        return self._divide("srem", left, right)

    def create_urem(self, left: Value, right: Value) -> Value:
        return self._divide("urem", left, right)

    def create_clampf(self, value: Value, low: Value, high: Value, nan: Any) -> Value:
        suffix = "imumf" if nan.name == "ALL" else "numf"
        raised = getattr(self, f"create_max{suffix}")(value, low)
        result = getattr(self, f"create_min{suffix}")(raised, high)
        if self.launch.lowering.clamps_by_magnitude and nan.name != "ALL":
            counts_as_positive = np.isnan(value.data) & (low.data == -high.data)
            result.data = np.where(counts_as_positive, high.data, result.data)
        is_crossed = ~(low.data <= high.data)
        return self._unless(is_crossed, "a clamp with no range between its bounds", result)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: list[Value], kind: Any, pure: bool
    ) -> Value:
        kind = element_of(kind)
        if "_as_" in symbol:
            return self.create_bitcast(operands[0], kind)
        if not (function := functions.libdevice(symbol, kind, self.launch.lowering)):
            self.launch.cannot_emulate(f"libdevice's {symbol}")
        result = _apply(function, *operands)
        return result if result.data.dtype == kind else self.create_fp_to_si(result, kind)

    def create_inline_asm(
        self, text: str, constraints: str, operands: list[Value], kinds: Any, pure: bool, pack: int
    ) -> Any:
        data = np.broadcast_arrays(*(operand.full() for operand in operands))
        try:
            results = assembly.run(text, data, [element_of(kind) for kind in kinds], pack)
        except NotImplementedError as gap:
            self.launch.cannot_emulate(f"inline asm {gap}")
        shape = operands[0].shape if operands else ()
        values = [Value(result, shape, undefined_in(*operands)) for result in results]
        return SimpleNamespace(get_result=values.__getitem__)

    def create_dot(
        self, left: Value, right: Value, total: Value, precision: Any, most_imprecise: int
    ) -> Value:
        launch, factors = self.launch, (left.full(), right.full())
        data = products.dot(*factors, total.data, precision.name, most_imprecise, launch.lowering)
        if products.sums_imprecisely(factors[0], total.data, most_imprecise, launch.lowering):
            launch.context.listener.note(
                f"The tl.dot at {launch.where} sums its fp8 products in 14 bits, as Hopper does; "
                "max_num_imprecise_acc limits how many it sums so."
            )
        if undefined := undefined_in(left, right, total):
            rows = left.undefined_lanes().any(-1, keepdims=True)
            columns = right.undefined_lanes().any(-2, keepdims=True)
            undefined = only_where(undefined, rows | columns | total.undefined_lanes())
        return Value(data, total.shape, undefined)

    def _rounded(self, value: Value, data: Array) -> Value:
        if self.launch.lowering.saturates_float16:
            data = functions.saturated_float16(data, value.data)
        return Value(data, value.shape, undefined_in(value))

    def create_fp_to_fp(self, value: Value, kind: Any, rounding: Any = None) -> Value:
        toward_zero, lowering = getattr(rounding, "name", "") == "RTZ", self.launch.lowering
        data = conversions.to_float(value.data, element_of(kind), toward_zero, lowering)
        return self._rounded(value, data)

    create_fp_trunc = create_fp_ext = create_fp_to_fp

    def create_si_to_fp(self, value: Value, kind: Any) -> Value:
        return self._rounded(value, value.data.astype(element_of(kind)))

    def create_ui_to_fp(self, value: Value, kind: Any) -> Value:
        return self._rounded(value, unsigned(value.data).astype(element_of(kind)))

    def create_fp_to_si(self, value: Value, kind: Any, is_signed: bool = True) -> Value:
        kind, launch = element_of(kind), self.launch
        data, outside = conversions.to_integer(value.data, kind, is_signed, launch.lowering)
        result = Value(data, value.shape, undefined_in(value))
        why = f"a float out of range for its cast to {'' if is_signed else 'u'}{kind}"
        if kind.itemsize == 8:
            return self._unless(outside, why, result)
        result.overflowed = launch.undefined(outside, why)
        return result

    def create_fp_to_ui(self, value: Value, kind: Any) -> Value:
        return self.create_fp_to_si(value, kind, is_signed=False)

    def create_int_cast(self, value: Value, kind: Any, is_signed: bool) -> Value:
        data = value.data if is_signed else unsigned(value.data)
        return _converted(value, data.astype(element_of(kind)))

    def create_bitcast(self, value: Value, kind: Any) -> Value:
        if isinstance(kind := element_of(kind), Pointer):
            return _converted(value, value.data, kind.pointee)
        return _converted(value, value.data.view(kind))

    create_int_to_ptr = create_ptr_to_int = create_bitcast

    def create_addptr(self, pointer: Value, offset: Value) -> Value:
        # The offset has already wrapped in its own width; only here is it widened.
        data = pointer.data + offset.data.astype(np.int64) * pointer.pointee.itemsize
        undefined = undefined_in(pointer, offset)
        return Value(data, pointer.shape, undefined, pointer.pointee, pointer.region)
