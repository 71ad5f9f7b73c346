"""What works in this installation, as plain data: for `doctor`, and for `coverage`."""

from dataclasses import dataclass, field

from workbench.core.reports.base import Report, Status

STANDS_IN = "reference stands in"


@dataclass(frozen=True)
class Entry:
    op: str
    implementation: str
    target: str
    dtypes: dict[str, str]  # For each, "passed", "failed", "could_not_run" or STANDS_IN.
    gap: str = ""


@dataclass(repr=False)
class CoverageData(Report):
    planned: int = 0
    results: list[Entry] = field(default_factory=list)

    @property
    def status(self) -> Status:
        if any(entry.gap for entry in self.results):
            return "failed"
        return "passed" if self.results else "could_not_run"


@dataclass(frozen=True)
class Finding:
    topic: str
    name: str
    found: str
    fix: str = ""
    is_fatal: bool = False


@dataclass(repr=False)
class DoctorData(Report):
    findings: list[Finding]

    @property
    def status(self) -> Status:
        return "failed" if any(each.is_fatal for each in self.findings) else "passed"
