"""Stands where Triton's IR builder does, and runs each operation. Here: those with effects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.fakegpu.triton.arithmetic import Arithmetic, constant
from workbench.fakegpu.triton.functions import ELEMENTWISE, flushing
from workbench.fakegpu.triton.launch import Launch
from workbench.fakegpu.triton.memory import Memory
from workbench.fakegpu.triton.values import TYPES, Array, Block, Value, is_float, unsigned

_ATOMICS: dict[str, Callable[..., Array]] = {
    **{name.upper(): ELEMENTWISE[name] for name in ("add", "fadd", "and", "or", "xor")},
    **{name.upper(): ELEMENTWISE[f"{name}si"] for name in ("max", "min")},
    **{f"U{name.upper()}": ELEMENTWISE[f"{name}ui"] for name in ("max", "min")},
    "XCHG": lambda old, new: new,
}
_TMA_ALIGNMENT = 16


@dataclass
class Tiled:
    """A tensor descriptor, or a block pointer: a tensor that is read a tile at a time."""

    base: Value
    shape: Sequence[Value]
    strides: Sequence[Value]
    tile: tuple[int, ...]
    offsets: Sequence[Value] = ()
    pads_with_nan: bool = False


class Builder(Arithmetic):
    def __init__(self, launch: Launch, options: Any, codegen_fns: Any, module_map: Any) -> None:
        self.launch, self.memory = launch, Memory(launch)
        self.options, self.codegen_fns, self.module_map = options, codegen_fns, module_map

    def create_load(self, pointer: Value, *hints: Any) -> Value:
        return self.memory.load(pointer, None, None)

    def create_masked_load(self, pointer: Value, mask: Value, other: Any, *hints: Any) -> Value:
        return self.memory.load(pointer, mask, other)

    def create_store(self, pointer: Value, value: Value, *hints: Any) -> None:
        self.memory.store(pointer, value, None)

    def create_masked_store(self, pointer: Value, value: Value, mask: Value, *hints: Any) -> None:
        self.memory.store(pointer, value, mask)

    def create_atomic_rmw(
        self, op: Any, pointer: Value, value: Value, mask: Value, *_: Any
    ) -> Value:
        update = _ATOMICS[op.name]
        if op.name == "FADD" and not self.launch.lowering.is_amd:
            update = flushing(update)
        return self.memory.atomic(pointer, mask, update, value)

    def create_atomic_cas(self, pointer: Value, expected: Value, value: Value, *_: Any) -> Value:
        def swap(old: Array, expected: Array, new: Array) -> Array:
            return np.where(unsigned(old) == unsigned(expected), new, old)

        return self.memory.atomic(pointer, None, swap, expected, value)

    def create_atomic_load(self, pointer: Value, mask: Value, *_: Any) -> Value:
        return self.memory.atomic(pointer, mask, lambda old: old)

    def create_atomic_store(self, pointer: Value, value: Value, mask: Value, *_: Any) -> None:
        self.memory.atomic(pointer, mask, _ATOMICS["XCHG"], value)

    def create_assert(self, condition: Value, message: str) -> None:
        if (false := ~condition.data & ~condition.undefined_lanes()).any():
            self.launch.fault(
                "assertion", f"assertion failed: {message}", int(np.argwhere(false)[0, 0])
            )

    def create_assume(self, condition: Value) -> None:
        if not condition.data.all():
            self.launch.context.listener.note(
                f"The tl.assume at {self.launch.where} is false for some inputs; "
                "on the device their results are undefined."
            )

    def _tile(
        self, tensor: Tiled, offsets: Sequence[Value], checked: Sequence[int]
    ) -> tuple[Value, Value]:
        """The pointers to a tile, and the mask of those inside the tensor's checked dimensions."""
        kind, rank = Block(None, tensor.tile), len(tensor.tile)
        pointer = self.create_splat(kind, tensor.base)
        inside = np.ones((1,) * (rank + 1), bool)
        for axis, size in enumerate(tensor.tile):
            start, stride, end = (
                self.create_splat(kind, each[axis]).data.astype(np.int64)
                for each in (offsets, tensor.strides, tensor.shape)
            )
            index = start + np.arange(size).reshape(-1, *[1] * (rank - 1 - axis))
            pointer = self.create_addptr(pointer, Value(index * stride))
            if axis in checked:
                inside = inside & (index >= 0) & (index < end)
        return pointer, Value(inside, tensor.tile)

    def _padding(self, tensor: Tiled, is_nan: bool) -> Value:
        filler = constant(tensor.base.pointee, np.nan if is_nan else 0)
        return self.create_splat(Block(None, tensor.tile), filler)

    def create_make_tensor_descriptor(
        self, base: Value, shape: Any, strides: Any, tile: Any, is_signed: bool, padding: Any
    ) -> Tiled:
        spans = [base.data, *(stride.data * base.pointee.itemsize for stride in strides[:-1])]
        if any((span % _TMA_ALIGNMENT).any() for span in spans):
            self.launch.fault(
                "misaligned", "a descriptor's base and strides must be 16-byte aligned"
            )
        return Tiled(base, shape, strides, tuple(map(int, tile)), (), "NAN" in str(padding).upper())

    def create_descriptor_load(self, tensor: Tiled, offsets: Any, *hints: Any) -> Value:
        pointer, mask = self._tile(tensor, offsets, range(len(tensor.tile)))
        return self.memory.load(pointer, mask, self._padding(tensor, tensor.pads_with_nan))

    def create_descriptor_store(self, tensor: Tiled, value: Value, offsets: Any) -> None:
        pointer, mask = self._tile(tensor, offsets, range(len(tensor.tile)))
        self.memory.store(pointer, value, mask)

    def create_descriptor_reduce(self, op: Any, tensor: Tiled, value: Value, offsets: Any) -> None:
        if op.name != "ADD":
            self.launch.cannot_emulate(f"a descriptor's atomic {op.name.lower()}")
        pointer, mask = self._tile(tensor, offsets, range(len(tensor.tile)))
        add = _ATOMICS["FADD" if is_float(pointer.pointee) else "ADD"]
        self.memory.atomic(pointer, mask, add, value)

    def create_make_block_ptr(
        self, base: Value, shape: Any, strides: Any, offsets: Any, tile: Any, order: Any
    ) -> Tiled:
        return Tiled(base, shape, strides, tuple(map(int, tile)), offsets)

    def create_advance(self, tensor: Tiled, steps: Sequence[Value]) -> Tiled:
        return replace(tensor, offsets=list(map(self.create_add, tensor.offsets, steps)))

    def create_tensor_pointer_load(
        self, tensor: Tiled, checked: Any, padding: Any, *_: Any
    ) -> Value:
        other = None if padding is None else self._padding(tensor, "NAN" in padding.name)
        return self.memory.load(*self._tile(tensor, tensor.offsets, checked), other)

    def create_tensor_pointer_store(
        self, tensor: Tiled, value: Value, checked: Any, *_: Any
    ) -> None:
        pointer, mask = self._tile(tensor, tensor.offsets, checked)
        self.memory.store(pointer, value, mask)

    def integers(self, numbers: Sequence[int]) -> list[Value]:
        return [constant(TYPES["int64"], number) for number in numbers]
