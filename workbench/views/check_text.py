"""A check's report for a terminal."""

from workbench.checking.report import CheckReport
from workbench.views.check_summary import STATUS_WORDS, headline, sections


def check_text(report: CheckReport) -> str:
    lines = [f"{STATUS_WORDS[report.status]}  {headline(report)}"]
    for section in sections(report):
        titles = [section.title, *[""] * len(section.lines)]
        lines += [f"  {title:<11}{line}".rstrip() for title, line in zip(titles, section.lines)]
    return "\n".join(lines)
