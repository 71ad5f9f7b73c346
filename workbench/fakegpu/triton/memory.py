"""Loads, stores and atomics, each checked for bounds, undefined lanes and races."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from workbench.fakegpu.triton.launch import Divergence, Launch
from workbench.fakegpu.triton.regions import Region
from workbench.fakegpu.triton.values import Array, Shape, Undefined, Value, is_float, unsigned

_INTEGER_POISON = 0x55


@dataclass
class _Access:
    """The active lanes that fall in one region, flattened."""

    region: Region
    memory: Array  # As unsigned integers of the access's width.
    index: Array
    ranks: Array
    shape: Shape
    active: Array | None

    def picked(self, array: Array) -> Array:
        spread = np.broadcast_to(array, self.shape)
        return spread.reshape(-1) if self.active is None else spread[self.active]

    def rows(self) -> Array:
        """For each lane, its program's place in the group."""
        return self.picked(np.arange(self.shape[0]).reshape(-1, *[1] * (len(self.shape) - 1)))

    def put(self, into: Array, values: Array) -> None:
        if self.active is None:
            into[...] = values.reshape(self.shape)
        else:
            into[self.active] = values

    def label(self, lane: int) -> str:
        address = self.memory.ctypes.data + int(self.index[lane]) * self.memory.itemsize
        return f"{self.region.name}[{(address - self.region.start) // self.region.itemsize}]"


class Memory:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._regions: dict[Any, Region] = {}

    def region(self, name: str, tensor: Tensor) -> Region:
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize)
        region = self._regions.setdefault(key, Region(name, tensor))
        if name not in region.name.split(" = "):  # One tensor passed twice is one region.
            region.name += f" = {name}"
        return region

    def load(self, pointer: Value, mask: Value | None, other: Value | None) -> Value:
        parts = [part for part in (pointer, mask, other) if part]
        shape = (max(len(part.data) for part in parts), *pointer.shape)
        kind = pointer.pointee
        data = np.empty(shape, kind)
        is_partial = mask is not None and not mask.data.all()
        if is_partial:
            data[...] = other.data if other else np.nan if is_float(kind) else _INTEGER_POISON
        for access in self._accesses("load", pointer, mask, shape):
            self._note_read(access)
            access.put(unsigned(data), access.memory.take(access.index))
        if mask is None or not is_partial or (other and not other.undefined):
            return Value(data, pointer.shape)
        if other and other.undefined:
            lanes, origins = ~mask.data & other.undefined.lanes, other.undefined.origins
        else:
            name = pointer.region.name if pointer.region else "memory"
            lanes = ~mask.data
            origins = (
                f"lanes of {name} that the load at line {self.launch.line} masks with no `other`",
            )
        return Value(data, pointer.shape, Undefined(lanes, origins))

    def store(self, pointer: Value, value: Value, mask: Value | None) -> None:
        launch = self.launch
        for access in self._accesses(
            "store", pointer, mask, (len(launch.programs), *pointer.shape)
        ):
            self._require_defined(access, value)
            region, values = access.region, access.picked(unsigned(value.data))
            if region.was_read and region.readers is None:  # It works in place: start again,
                self._ledger(access)  # this time noting who reads what.
                region.readers = np.zeros_like(region.writers)
                raise Divergence([launch.programs])
            before = launch.write(access.memory, access.index, values)
            launch.changes += 1
            if not launch.is_synchronised:
                self._note_write(access, values, before)

    def atomic(
        self, pointer: Value, mask: Value | None, update: Callable[..., Array], *operands: Value
    ) -> Value:
        """`update(old, *operands)`, lane after lane. Gives the old values."""
        launch, kind = self.launch, pointer.pointee
        launch.is_synchronised = True
        result = np.zeros((len(launch.programs), *pointer.shape), kind)
        for access in self._accesses("atomic", pointer, mask, result.shape):
            for operand in operands:
                self._require_defined(access, operand)
            picked = [access.picked(operand.data) for operand in operands]
            old = np.empty(len(access.index), kind)
            for lanes in _rounds(access.index):
                index = access.index[lanes]
                old[lanes] = access.memory.take(index).view(kind)
                new = unsigned(update(old[lanes], *(each[lanes] for each in picked)))
                launch.changes += bool((launch.write(access.memory, index, new) != new).any())
            access.put(result, old)
        masked = launch.undefined(~mask.data, "lanes masked in the atomic") if mask else None
        return Value(result, pointer.shape, masked)

    def _accesses(
        self, verb: str, pointer: Value, mask: Value | None, shape: Shape
    ) -> Iterator[_Access]:
        launch, width = self.launch, pointer.pointee.itemsize
        active = None if mask is None or mask.data.all() else np.broadcast_to(mask.data, shape)
        for part, role, lanes in ((mask, "mask", None), (pointer, "address", active)):
            if part and part.undefined:
                doubtful = part.undefined.lanes if lanes is None else part.undefined.lanes & lanes
                if doubtful.any():
                    what = f"the {role} of a {verb} depends on {part.undefined.origin}"
                    launch.fault("undefined", what, int(np.argwhere(doubtful)[0, 0]))
        for region, lanes in self._by_region(pointer, active, shape):
            memory, first = region.array(pointer.pointee)
            access = _Access(region, memory, memory[:0], memory[:0], shape, lanes)
            offsets = access.picked(pointer.data - region.start)
            if not len(offsets):
                continue
            aligned = offsets if first == region.start else offsets + (region.start - first)
            access.index = aligned >> width.bit_length() - 1
            access.ranks, outside = region.ranks(offsets, width)
            if outside is not None:
                lane = int(outside.argmax())
                what = f"{verb} of {access.label(lane)} is out of bounds"
                what += f": {region.name} is {region.describe()}"
                launch.fault("out_of_bounds", what, int(access.rows()[lane]))
            if width > region.itemsize and (odd := aligned % width != 0).any():
                what = f"{verb} of {width} bytes from {region.name} is not aligned to {width}"
                launch.fault("misaligned", what, int(access.rows()[odd.argmax()]))
            yield access

    def _by_region(
        self, pointer: Value, active: Array | None, shape: Shape
    ) -> Iterator[tuple[Region, Array | None]]:
        if pointer.region:
            yield pointer.region, active
            return
        left = np.ones(shape, bool) if active is None else active.copy()
        for region in self._regions.values():
            inside = (
                left
                & (pointer.data >= region.start)
                & (pointer.data < region.start + region.nbytes)
            )
            left &= ~inside
            yield region, inside
        if left.any():
            self.launch.cannot_emulate("a pointer, made in the kernel, to no tensor passed in")

    def _require_defined(self, access: _Access, value: Value) -> None:
        if value.undefined and (lanes := access.picked(value.undefined.lanes)).any():
            lane = int(lanes.argmax())
            what = f"what is stored to {access.label(lane)} depends on {value.undefined.origin}"
            self.launch.fault("undefined", what, int(access.rows()[lane]))
        if value.overflowed and access.picked(value.overflowed.lanes).any():
            self.launch.context.listener.note(
                f"{access.region.name} gets the low bits of {value.overflowed.origin}, "
                "since the chip does not clamp it."
            )

    def _ledger(self, access: _Access) -> tuple[Array, Array]:
        """Each lane's place in its region's records, and its program's mark."""
        region = access.region
        if region.writers is None:
            region.unit = min(region.itemsize, access.memory.itemsize)
            region.writers = np.zeros(region.count * region.itemsize // region.unit, np.int32)
        marks = (self.launch.programs[: access.shape[0]] + 1).astype(np.int32)
        marks = access.picked(marks.reshape(-1, *[1] * (len(access.shape) - 1)))
        return access.ranks >> region.unit.bit_length() - 1, marks

    def _note_read(self, access: _Access) -> None:
        region, launch = access.region, self.launch
        region.was_read = True
        if region.writers is None or launch.is_synchronised:
            return
        places, marks = self._ledger(access)
        is_shared = access.shape[0] < len(launch.programs)  # Every program reads these lanes.
        writers = region.writers.take(places)
        if (foreign := (writers != 0) & ((writers != marks) | is_shared)).any():
            if is_shared:
                raise Divergence(np.array_split(launch.programs, 2))
            self._race(access, foreign, writers, "reads {}, which program {} writes")
        if region.readers is not None:
            earlier = launch.write(region.readers, places, marks)
            several = (earlier != 0) & (earlier != marks) | (region.readers.take(places) != marks)
            launch.write(region.readers, places[several | is_shared], -1)

    def _note_write(self, access: _Access, values: Array, before: Array) -> None:
        region, launch = access.region, self.launch
        places, marks = self._ledger(access)
        assert region.writers is not None
        earlier = launch.write(region.writers, places, marks)
        for others, theirs in ((earlier, before), (region.writers.take(places), None)):
            if not (clash := (others != marks) & (others != 0)).any():
                continue
            theirs = access.memory.take(access.index) if theirs is None else theirs
            if (differs := clash & (theirs != values)).any():
                self._race(
                    access, differs, others, "writes {}, and program {} writes another value"
                )
            launch.context.listener.note(
                f"Several programs write the same value to one element of {region.name}, "
                f"at {launch.where}."
            )
        if region.readers is not None:
            readers = region.readers.take(places)
            if (foreign := (readers != 0) & (readers != marks) & (before != values)).any():
                self._race(access, foreign, readers, "writes {}, which program {} reads")

    def _race(self, access: _Access, lanes: Array, marks: Array, template: str) -> None:
        lane = int(lanes.argmax())
        other = self.launch.coordinates(int(marks[lane]) - 1) if marks[lane] > 0 else "(another)"
        what = f"a race: this program {template.format(access.label(lane), other)}"
        self.launch.fault("race", what, int(access.rows()[lane]))


def _rounds(index: Array) -> list[Array]:
    """The lanes in turns, with no address twice in a turn, and each address's lanes in order."""
    order = np.argsort(index, kind="stable")
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    turn = np.arange(len(index)) - np.repeat(starts, np.diff(starts, append=len(index)))
    by_turn = np.argsort(turn, kind="stable")
    return np.split(order[by_turn], np.flatnonzero(np.diff(turn[by_turn])) + 1)
