"""The coverage table, for a terminal."""

from workbench.cases.recipe import DTYPES
from workbench.checking.coverage import STANDS_IN, CoverageReport, Entry
from workbench.views.bench_text import aligned
from workbench.views.check_summary import STATUS_WORDS, counted

_MARKS = {"passed": "ok", "failed": "FAIL", "could_not_run": "?"}


def _cell(entry: Entry) -> str:
    if STANDS_IN in entry.dtypes.values():
        return "reference"
    return " ".join(_MARKS[status] for status in entry.dtypes.values())


def coverage_text(report: CoverageReport) -> str:
    columns = list(dict.fromkeys((each.implementation, each.target) for each in report.results))
    rows = [["", *(name for name, _ in columns)], ["op", *(target for _, target in columns)]]
    for op in dict.fromkeys(entry.op for entry in report.results):
        rows.append([op, *(_cell(entry) for entry in report.results if entry.op == op)])
    gaps = [f"{e.op}, {e.implementation} on {e.target}: {e.gap}" for e in report.results if e.gap]
    dtypes = [name for name in DTYPES if any(name in entry.dtypes for entry in report.results)]
    key = f"A mark each for {', '.join(dtypes)}; 'reference' is where the reference stands in."
    title = f"{STATUS_WORDS[report.status]}  {counted(len(gaps), 'gap')}"
    return "\n  ".join([title, *aligned(rows), key, *gaps])
