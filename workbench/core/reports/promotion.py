"""What a promotion would write, and whether it has, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from workbench.core.reports.base import Report, Status
from workbench.core.reports.check import CheckData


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
