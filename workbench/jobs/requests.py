"""What a caller asks of a worker that times."""

from dataclasses import dataclass
from typing import Any

from workbench.candidates.snapshot import Snapshot
from workbench.cases.recipe import Case
from workbench.checking.request import Layer
from workbench.workers.job import DEFAULT_TIMEOUT


@dataclass(frozen=True)
class BenchRequest:
    layer: Layer
    candidate: Snapshot
    cases: tuple[Case, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    peers: tuple[str, ...] | None = None
    most_elements: int | None = None
    between_matmuls: bool = False
    timeout: float = DEFAULT_TIMEOUT  # For a job that watches over ranks of its own.
    earlier: tuple[str, Snapshot] | None = None  # A revision, and the candidate as it was then.


@dataclass(frozen=True)
class SweepRequest:
    bench: BenchRequest
    settings: tuple[tuple[tuple[str, Any], ...], ...]
    seconds: float
