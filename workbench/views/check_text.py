"""A check's report for a terminal."""

from workbench.checking.report import CheckReport
from workbench.views.check_summary import STATUS_WORDS, headline, sections
from workbench.views.text import sections_text


def check_text(report: CheckReport) -> str:
    return sections_text(f"{STATUS_WORDS[report.status]}  {headline(report)}", sections(report))
