"""What `tune` found and what `promote` would write, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from workbench.core.case import Case
from workbench.core.reports.base import Report, Status
from workbench.core.reports.check import CheckData


@dataclass(frozen=True)
class Winner:
    case: Case
    parameters: dict[str, Any]
    seconds: float
    slowest_seconds: float
    hardware: str
    dtypes: list[str]
    sizes: tuple[int, ...]
    is_noisy: bool = False  # The timings were too noisy to compare, so it is not saved.


@dataclass(repr=False)
class TuneData(Report):
    op: str
    candidate: str
    target: str
    digest: str
    planned: int
    valid_configs: list[dict[str, Any]] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # A config, and how it fails.
    winners: list[Winner] = field(default_factory=list)
    reason: str = ""
    saved_to: str = ""
    noisy: list[Case] = field(default_factory=list)  # Timed, but too noisy to have a winner.
    awaits_promotion: bool = False  # The saved winners are for source that production lacks.

    @property
    def status(self) -> Status:
        return "passed" if self.winners else "could_not_run" if self.valid_configs else "failed"


@dataclass(repr=False)
class PromotionData(Report):
    check: CheckData
    diff: str = ""
    paths: list[str] = field(default_factory=list)
    reason: str = ""
    is_written: bool = False
    notes: list[str] = field(default_factory=list)  # What production loses by it.
    covered: dict[str, Any] = field(default_factory=dict)  # The calls that the kernel will get.
    chips: list[str] = field(default_factory=list)

    @property
    def status(self) -> Status:
        return "passed" if self.is_written else "failed" if self.check.failure else "could_not_run"
