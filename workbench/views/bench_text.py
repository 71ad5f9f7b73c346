"""A benchmark's report for a terminal."""

from workbench.timing.report import BenchReport
from workbench.views.bench_summary import headline, notes, table
from workbench.views.check_summary import STATUS_WORDS


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def bench_text(report: BenchReport) -> str:
    title = f"{STATUS_WORDS[report.status]}  {headline(report)}"
    return "\n  ".join([title, *aligned(table(report)), *notes(report)])
