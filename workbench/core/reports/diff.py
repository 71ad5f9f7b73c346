"""Where one case's output is wrong, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from workbench.core.case import Case

if TYPE_CHECKING:  # A check from the command line loads no NumPy.
    import numpy as np

    Grid = np.ndarray[Any, Any]

Window = tuple[int, int, int, int]  # The first row, the end row, the first column, the end column.
ULP_EDGES = (0.5, 1, 2, 4, 8, 16, 64, 256, 1024)


@dataclass(frozen=True)
class Element:
    index: list[int]
    row: int
    column: int
    value: float
    expected: float  # The fp64 reference, or the other candidate's value.
    reference: float
    error: float


@dataclass(eq=False)
class Diff:
    """One output, seen as rows. Each point of a grid is the worst element of a block."""

    case: Case
    problem: str = ""  # Why there is nothing to show.
    against: str = "the fp64 reference"
    outputs: list[str] = field(default_factory=list)
    output: str = ""
    shape: tuple[int, int] = (0, 0)
    window: Window = (0, 0, 0, 0)
    block: tuple[int, int] = (1, 1)
    allowed: float = 0.0
    errors: Grid | None = None  # Normalized.
    specials: Grid | None = None  # 1 for a wrong infinity, 2 for a NaN that is wrong or missing.
    values: Grid | None = None  # With `expected`, once a block is one element.
    expected: Grid | None = None
    ulps: list[int] = field(default_factory=list)  # How many errors fall up to each edge, and past.
    reference_ulps: list[int] = field(default_factory=list)
    worst: list[Element] = field(default_factory=list)
