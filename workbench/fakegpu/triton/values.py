"""A kernel's values, for many programs at once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]
Shape = tuple[int, ...]

# By the name that Triton's builder gives the type. As in its IR, integers have no sign.
TYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(kind)
    for name, kind in {
        "int1": np.bool_,
        "int8": np.int8,
        "int16": np.int16,
        "int32": np.int32,
        "int64": np.int64,
        "half": np.float16,
        "bf16": ml_dtypes.bfloat16,
        "float": np.float32,
        "double": np.float64,
        "fp8e4nv": ml_dtypes.float8_e4m3fn,
        "fp8e5": ml_dtypes.float8_e5m2,
        "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
        "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
    }.items()
}


class Pointer(NamedTuple):
    pointee: Any


class Block(NamedTuple):
    element: Any
    shape: Shape


def element_of(kind: Any) -> Any:
    return kind.element if isinstance(kind, Block) else kind


class Undefined(NamedTuple):
    """Lanes that may hold anything on the device, and where they came from."""

    lanes: Array
    origins: tuple[str, ...]

    @property
    def origin(self) -> str:
        return ", or on ".join(self.origins)

    def moved(self, move: Any) -> "Undefined":
        return Undefined(move(self.lanes), self.origins)


@dataclass(slots=True, eq=False)
class Value:
    """`data` has an axis for the programs, then one for each of `shape`; any may have size one.

    A pointer's data is its address, and `region` is the argument that it was derived from.
    The lanes in `overflowed` were too large for their narrow type. A store keeps their low bits,
    which `data` holds; any other use may see the rest, so it is undefined.
    """

    data: Array
    shape: Shape = ()
    undefined: Undefined | None = None
    pointee: Any = None
    region: Any = None
    overflowed: Undefined | None = None

    def full(self, array: Array | None = None) -> Array:
        """`data`, or an array like it, with every axis but the programs' at its true size."""
        array = self.data if array is None else array
        shape = (len(array), *self.shape)
        return array if array.shape == shape else np.broadcast_to(array, shape)

    def rearranged(self, shape: Shape, move: Any) -> "Value":
        undefined = self.undefined and self.undefined.moved(move)
        overflowed = self.overflowed and self.overflowed.moved(move)
        return Value(move(self.data), shape, undefined, self.pointee, self.region, overflowed)

    def undefined_lanes(self) -> Array:
        undefined = undefined_in(self)
        return undefined.lanes if undefined else np.zeros((1,) * self.data.ndim, bool)


def undefined_in(*values: Value) -> Undefined | None:
    """The lanes of a result that is computed from these values, lane by lane."""
    found = None
    for value in values:
        if value.undefined or value.overflowed:
            found = either(either(found, value.undefined), value.overflowed)
    return found


def either(first: Undefined | None, second: Undefined | None) -> Undefined | None:
    if not (first and second):
        return first or second
    origins = tuple(dict.fromkeys(first.origins + second.origins))
    return Undefined(first.lanes | second.lanes, origins)


def only_where(undefined: Undefined | None, lanes: Array) -> Undefined | None:
    return Undefined(lanes, undefined.origins) if undefined and lanes.any() else None


def unsigned(data: Array) -> Array:
    return data.view(f"u{data.itemsize}")


def is_float(kind: np.dtype[Any]) -> bool:
    return kind.kind not in "biu"


def upcast(data: Array) -> Array:
    return data.astype(np.float32) if data.itemsize < 4 else data
