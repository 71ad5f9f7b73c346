"""What a check found, as plain data."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from workbench.core.case import Case
from workbench.core.chips import CompiledKernel
from workbench.core.reports.base import Report, Status

# After one of these, the process that ran the candidate can run nothing more.
FATAL_KINDS = ("crashed", "exited", "hung", "out_of_memory", "illegal_access")


def rounded(error: float) -> str:
    return f"{error:,.0f}" if 100 <= error < 1e9 else f"{error:.3g}"


@dataclass(frozen=True)
class CaseResult:
    """`error` and `allowed` are normalized errors, for the output closest to its tolerance."""

    case: Case
    status: Literal["passed", "failed", "skipped"]
    kind: str = ""
    detail: str = ""
    output: str = ""
    error: float | None = None
    allowed: float | None = None
    elements: int = 0
    identical: int = 0  # Elements that equal the reference's bit for bit.
    program: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Cause:
    """What the fault looks like, and the observation that says so."""

    name: str
    evidence: str


@dataclass(frozen=True)
class Failure:
    first: CaseResult
    smallest: CaseResult
    causes: tuple[Cause, ...] = ()
    inputs: dict[str, str] = field(default_factory=dict)  # Of the smallest case.
    is_repeatable: bool = True  # By that case alone, on a freshly loaded candidate.
    test: str = ""


@dataclass
class Observations:
    """What a fake device saw while the candidate ran."""

    kernels: list[CompiledKernel] = field(default_factory=list)
    programs: int = 0
    calls: int = 0  # Of the candidate, on a fake GPU,
    launching_calls: int = 0  # and those of them in which a kernel ran.
    launches: dict[str, int] = field(default_factory=dict)  # By the kernel's name.
    mocked_calls: dict[str, int] = field(default_factory=dict)
    attributes: list[str] = field(default_factory=list)  # Of modules, set as the user holds them.
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class Started(NamedTuple):
    planned: int
    ran_on: str
    versions: dict[str, str]
    restriction: str = ""


class Finished(NamedTuple):
    observations: Observations
    failure: Failure | None = None
    repeats: bool | None = None
    batch_invariant: bool | None = None


@dataclass(repr=False)
class CheckData(Report):
    op: str
    candidate: str
    target: str
    ran_on: str = ""
    backward: bool = False
    planned: int = 0
    results: list[CaseResult] = field(default_factory=list)
    failure: Failure | None = None
    reason: str = ""  # Why there is no verdict.
    repeats: bool | None = None
    batch_invariant: bool | None = None
    observations: Observations = field(default_factory=Observations)
    printed: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    finished: bool = False
    world_size: int | None = None
    cluster: str | None = None
    restriction: str = ""  # What the request left out of a full check.

    @property
    def status(self) -> Status:
        if self.failure:
            return "failed"
        ran = any(result.status == "passed" for result in self.results)
        return "passed" if self.finished and ran and not self.reason else "could_not_run"

    @property
    def narrowed(self) -> str:
        """Why this is less than a full check, if it is."""
        is_mostly_skipped = 2 * len(self.with_status("skipped")) > len(self.results)
        return self.restriction or ("most cases skipped" if is_mostly_skipped else "")

    @property
    def identical_share(self) -> float | None:
        """Of the elements compared, the share that match the reference bit for bit."""
        elements = sum(result.elements for result in self.results)
        return sum(result.identical for result in self.results) / elements if elements else None

    def worst_case(self) -> CaseResult | None:
        measured = (result for result in self.results if result.allowed)
        return max(measured, key=lambda r: (r.error or 0) / (r.allowed or 1), default=None)

    def with_status(self, status: str) -> list[CaseResult]:
        return [result for result in self.results if result.status == status]

    def __repr__(self) -> str:
        return f"<{self.status}: {self.candidate} as {self.op} on {self.target}>"
