"""One launch: runs its programs in lockstep, and apart where their control flow differs."""

import linecache
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from workbench.core.errors import CouldNotRun, KernelFault
from workbench.fakegpu.context import Context
from workbench.fakegpu.triton.lowering import Lowering
from workbench.fakegpu.triton.values import Array, Shape, Undefined, Value

_MOST_LANES = 2**18  # In one value, over all programs of a group.


class Divergence(BaseException):
    """These programs cannot go on together: undo their work, and run these groups instead."""

    def __init__(self, groups: list[Array]) -> None:
        self.groups = groups


@dataclass
class Launch:
    context: Context
    grid: tuple[int, int, int]
    still_working: Callable[[], None]
    lowering: Lowering
    programs: Array = field(init=False)  # The running group, as flat indices into the grid.
    filename: str = ""
    line: int = 0
    # After an atomic, a program may hold a lock, so its plain accesses are not races.
    is_synchronised: bool = False
    is_combining: bool = False  # Inside the combine function of a reduction or scan.
    changes: int = 0  # How many accesses have changed memory.
    _undo: list[tuple[Array, Array, Array]] = field(default_factory=list)
    _group_size: int = 2**16

    def run(self, kernel: Callable[[], None]) -> None:
        count = math.prod(self.grid)
        watched = self._watched()
        if watched is not None:
            self._run_groups(np.array([watched]), kernel)
        start = 0
        while start < count:
            group = np.arange(start, min(count, start + self._group_size))
            start += len(group)
            self._run_groups(group[group != watched], kernel)
        self.context.listener.on_programs(count)

    def _run_groups(self, programs: Array, kernel: Callable[[], None]) -> None:
        waiting = [programs] if len(programs) else []
        while waiting:
            self.programs, self.is_synchronised, self.is_combining = waiting.pop(), False, False
            self._undo.clear()
            try:
                kernel()
            except Divergence as divergence:
                for array, index, before in reversed(self._undo):
                    array[index] = before
                waiting += sorted(divergence.groups, key=lambda group: -group[0])
            self.still_working()

    def write(self, array: Array, index: Array, values: Any) -> Array:
        """`array[index] = values`, so that it can be undone. Gives what was there."""
        before = array.take(index)
        self._undo.append((array, index, before))
        array[index] = values
        return before

    def make_room_for(self, shape: Shape) -> None:
        fitting = max(1, _MOST_LANES // math.prod(shape))
        if len(self.programs) > fitting:
            self._group_size = fitting
            raise Divergence(np.split(self.programs, range(fitting, len(self.programs), fitting)))

    def uniform(self, value: Value) -> Any:
        """A scalar that decides control flow, and so must be the same for the whole group."""
        if value.undefined and value.undefined.lanes.any():
            row = int(value.undefined.lanes.argmax())
            self.fault("undefined", f"a branch or loop depends on {value.undefined.origin}", row)
        data = value.data.reshape(-1)
        if len(data) == 1 or (data == data[0]).all():
            return data[0].item()
        if self.is_combining:
            self.cannot_emulate("a branch inside the combine function of a reduction or scan")
        order = np.argsort(data, kind="stable")
        raise Divergence(np.split(self.programs[order], np.flatnonzero(np.diff(data[order])) + 1))

    def coordinates(self, flat: Any) -> tuple[Any, ...]:
        width, height, _ = self.grid
        return flat % width, flat // width % height, flat // (width * height)

    def _watched(self) -> int | None:
        if self.context.debugging is None:
            return None
        if not all(0 <= at < size for at, size in zip(self.context.debugging.program, self.grid)):
            self.context.listener.note(f"A grid of {self.grid} has no such program to debug.")
            return None
        return int(np.ravel_multi_index(self.context.debugging.program[::-1], self.grid[::-1]))

    @property
    def is_watched(self) -> bool:
        return len(self.programs) == 1 and self.programs[0] == self._watched()

    @property
    def where(self) -> str:
        return f"{self.filename}, line {self.line}"

    def undefined(self, lanes: Array, why: str) -> Undefined | None:
        return Undefined(lanes, (f"{why} at line {self.line}",)) if lanes.any() else None

    def fault(self, kind: str, what: str, row: int = 0) -> NoReturn:
        program = self.coordinates(int(self.programs[row]))
        source = linecache.getline(self.filename, self.line).strip()
        raise KernelFault(
            kind, f"{what}\nin program {program}, at {self.where}\n    {source}", program
        )

    def cannot_emulate(self, what: str) -> NoReturn:
        raise CouldNotRun(
            f"{self.context.name} cannot emulate {what}, at {self.where}; it needs a real GPU"
        )
