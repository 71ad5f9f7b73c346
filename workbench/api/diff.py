"""`diff`: where one case's output is wrong. The tensors stay in the worker; a tile comes back."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.candidates.freezing import Candidate, freeze
from workbench.candidates.snapshot import Snapshot
from workbench.cases.recipe import Case
from workbench.checking.request import Layer
from workbench.devices.declarations import FakeDevice
from workbench.devices.targets import Target
from workbench.errors import CouldNotRun
from workbench.workers import pool, targeting
from workbench.workers.output import Output
from workbench.workers.protocol import WorkerLost

Window = tuple[int, int, int, int]  # The first row, the end row, the first column, the end column.
ULP_EDGES = (0.5, 1, 2, 4, 8, 16, 64, 256, 1024)
Grid = np.ndarray[Any, Any]


@dataclass(frozen=True)
class DiffRequest:
    layer: Layer
    candidate: Snapshot
    case: Case
    against: Snapshot | None
    backward: bool
    output: str | None
    window: Window | None


@dataclass(frozen=True)
class Element:
    index: list[int]
    row: int
    column: int
    value: float
    expected: float  # The truth, or the other candidate's value.
    reference: float
    error: float


@dataclass(eq=False)
class Diff:
    """One output, seen as rows. Each cell of a grid stands for a block, by its worst element."""

    case: Case
    problem: str = ""  # Why there is nothing to show.
    against: str = "the truth"
    outputs: list[str] = field(default_factory=list)
    output: str = ""
    shape: tuple[int, int] = (0, 0)
    window: Window = (0, 0, 0, 0)
    block: tuple[int, int] = (1, 1)
    allowed: float = 0.0
    errors: Grid | None = None  # In units.
    specials: Grid | None = None  # 1 for a wrong infinity, 2 for a NaN that is wrong or missing.
    values: Grid | None = None  # With `expected`, once a block is one element.
    expected: Grid | None = None
    ulps: list[int] = field(default_factory=list)  # How many errors fall up to each edge, and past.
    reference_ulps: list[int] = field(default_factory=list)
    worst: list[Element] = field(default_factory=list)


def diff(
    op: Candidate | Layer,
    candidate: Candidate,
    case: str | Case = "",
    *,
    against: Candidate | None = None,
    output: str | None = None,
    window: Window | None = None,
    target: str | FakeDevice | Target | None = None,
    example: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    timeout: float = pool.DEFAULT_TIMEOUT,
    cancel: threading.Event | None = None,
) -> Diff:
    """The candidate's errors on one case: against the truth, or `against` another candidate."""
    where, case = targeting.resolve(target), Case.parse(case)
    try:
        other = None if against is None else freeze(against)
        layer = Layer.of(op, example, kwargs)
        request = DiffRequest(layer, freeze(candidate), case, other, backward, output, window)
        job = pool.Job("workbench.checking.tiles:run", where, request, timeout)
        job.cancel, job.output = cancel, Output(echo=False)
        return pool.run(job)
    except CouldNotRun as reason:
        return Diff(case, str(reason))
    except WorkerLost as lost:
        return Diff(case, f"it {lost}")
