"""What a caller asks of each job, as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from workbench.candidates.op_ref import OpRef
from workbench.candidates.snapshot import Snapshot
from workbench.core.case import Case
from workbench.core.reports.diff import Window
from workbench.fakegpu.context import Debugging
from workbench.workers.job import DEFAULT_TIMEOUT


@dataclass(frozen=True)
class CheckRequest:
    layer: OpRef
    candidate: Snapshot
    cases: tuple[Case, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    seed: int = 0
    backward: bool = False
    exhaustive: bool = False
    keep_going: bool = False
    debugging: Debugging | None = None
    compile: bool = False

    def restriction(self, all_dtypes: Iterable[str]) -> str:
        """What it leaves out of a full check, in words."""
        if self.cases is not None:
            return "chosen cases only"
        if self.dtypes and not set(all_dtypes) <= set(self.dtypes):
            return f"{' and '.join(self.dtypes)} only"
        return ""


@dataclass(frozen=True)
class DiffRequest:
    layer: OpRef
    candidate: Snapshot
    case: Case
    against: Snapshot | None
    backward: bool
    output: str | None
    window: Window | None


@dataclass(frozen=True)
class BenchRequest:
    layer: OpRef
    candidate: Snapshot
    cases: tuple[Case, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    peers: tuple[str, ...] | None = None
    most_elements: int | None = None
    between_matmuls: bool = False
    timeout: float = DEFAULT_TIMEOUT
    earlier: tuple[str, Snapshot] | None = None  # A revision, and the candidate as it was then.


@dataclass(frozen=True)
class SweepRequest:
    bench: BenchRequest
    settings: tuple[tuple[tuple[str, Any], ...], ...]
    seconds: float


@dataclass(frozen=True)
class ModelRequest:
    name: str
    saved: str | bytes | None  # A model object: its file, or for a cluster the file's bytes.
    selection: tuple[str, ...]
    swaps: dict[str, Snapshot]
    enforce_eager: bool
    dtype: str | None
    prompt: str | None
    image: bytes | None
    inputs: Snapshot | None
    new_tokens: int
    trust_remote_code: bool
