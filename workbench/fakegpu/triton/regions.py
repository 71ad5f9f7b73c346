"""The memory of one tensor argument: exactly its own elements, and not the gaps between them."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from workbench.core.case import dtype_name
from workbench.fakegpu.triton.values import Array


class Region:
    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor
        self.start, self.itemsize = tensor.data_ptr(), tensor.itemsize
        steps = sorted((s, n) for n, s in zip(tensor.shape, tensor.stride()) if n > 1 and s)
        span = sum(stride * (size - 1) for stride, size in steps) + 1 if tensor.numel() else 0
        self.nbytes = span * self.itemsize
        # Runs of evenly spaced elements, as (stride, size), outermost first.
        runs: list[tuple[int, int]] = []
        for stride, size in steps:
            if runs and stride == runs[0][0] * runs[0][1]:
                runs[0] = (runs[0][0], runs[0][1] * size)
            else:
                runs.insert(0, (stride, size))
        overlaps = any(
            stride <= sum(inner * (size - 1) for inner, size in runs[at + 1 :])
            for at, (stride, _) in enumerate(runs)
        )
        self._runs = [] if overlaps or runs == [(1, span)] else runs
        self.count = int(np.prod([size for _, size in self._runs])) if self._runs else span
        # For each unit of memory: 1 + the program that wrote it, or read it (-1 if several did).
        self.writers: Array | None = None
        self.readers: Array | None = None
        self.unit = self.itemsize
        self.was_read = False

    def describe(self) -> str:
        strides = f" with strides {list(self.tensor.stride())}" if self._runs else ""
        return f"{dtype_name(self.tensor.dtype)}{list(self.tensor.shape)}{strides}"

    def array(self, kind: np.dtype[Any]) -> tuple[Array, int]:
        """The memory as elements of this type, and the address of the first."""
        first = self.start - self.start % kind.itemsize
        count = max(1, (self.start + self.nbytes - first) // kind.itemsize)
        layout = {"data": (first, False), "shape": (count,), "typestr": f"<u{kind.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3})), first

    def ranks(self, offsets: Array, width: int) -> tuple[Array, Array | None]:
        """For accesses of `width` bytes at these byte offsets: where they fall if the gaps are
        squeezed out, and which of them are outside the tensor, if any are."""
        if offsets.min() < 0 or offsets.max() + width > self.nbytes:
            outside = (offsets < 0) | (offsets + width > self.nbytes)
            if not self._runs:
                return offsets, outside
        elif not self._runs:
            return offsets, None
        ranks, outside = self._squeezed(offsets)
        if width > self.itemsize:
            outside |= self._squeezed(offsets + width - 1)[1]
        return ranks, outside if outside.any() else None

    def _squeezed(self, offsets: Array) -> tuple[Array, Array]:
        rest, ranks, outside = offsets, np.zeros_like(offsets), offsets < 0
        for stride, size in self._runs:
            step = rest // (stride * self.itemsize)
            rest = rest - step * (stride * self.itemsize)
            outside |= step >= size
            ranks = ranks * size + step
        return ranks * self.itemsize + rest, outside | (rest >= self.itemsize)
