"""What this machine can do, as plain data."""

from dataclasses import dataclass

from workbench.core.reports.base import Report, Status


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
