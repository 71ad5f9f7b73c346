"""Reports as text, for a terminal."""

from itertools import zip_longest

from workbench.core.case import DTYPES
from workbench.core.reports.base import Report, counted
from workbench.core.reports.bench import BenchData
from workbench.core.reports.check import CheckData
from workbench.core.reports.diff import Diff
from workbench.core.reports.installation import STANDS_IN, CoverageData, DoctorData, Entry
from workbench.core.reports.model import ModelData
from workbench.core.reports.shipping import PromotionData, TuneData
from workbench.core.targets import Target
from workbench.views import bench_summary, check_summary, diff_summary, model_summary
from workbench.views.bench_summary import duration, labels
from workbench.views.check_summary import STATUS_WORDS, Section

_MARKS = {"passed": "ok", "failed": "FAIL", "could_not_run": "?"}


def _with_status(report: Report, headline: str, *lines: str) -> str:
    return "\n  ".join([f"{STATUS_WORDS[report.status]}  {headline}", *lines])


def _with_sections(report: Report, headline: str, sections: list[Section]) -> str:
    rows = (row for each in sections for row in zip_longest([each.title], each.lines, fillvalue=""))
    return _with_status(report, headline, *(f"{title:<11}{line}".rstrip() for title, line in rows))


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def check_text(report: CheckData) -> str:
    return _with_sections(report, check_summary.headline(report), check_summary.sections(report))


def model_text(report: ModelData) -> str:
    return _with_sections(report, model_summary.headline(report), model_summary.sections(report))


def bench_text(report: BenchData) -> str:
    table, notes = _aligned(bench_summary.table(report)), bench_summary.notes(report)
    return _with_status(report, bench_summary.headline(report), *table, *notes)


def diff_text(diff: Diff) -> str:
    table = _aligned(diff_summary.table(diff))
    return "\n  ".join([diff_summary.headline(diff), *table, *diff.problem.splitlines()])


def _marks(entry: Entry) -> str:
    if STANDS_IN in entry.dtypes.values():
        return "reference"
    return " ".join(_MARKS[status] for status in entry.dtypes.values())


def coverage_text(report: CoverageData) -> str:
    columns = list(dict.fromkeys((each.implementation, each.target) for each in report.results))
    rows = [["", *(name for name, _ in columns)], ["op", *(target for _, target in columns)]]
    for op in dict.fromkeys(entry.op for entry in report.results):
        rows.append([op, *(_marks(entry) for entry in report.results if entry.op == op)])
    gaps = [f"{e.op}, {e.implementation} on {e.target}: {e.gap}" for e in report.results if e.gap]
    dtypes = [name for name in DTYPES if any(name in entry.dtypes for entry in report.results)]
    key = f"One mark each for {', '.join(dtypes)}; 'reference' is a fallback to the reference."
    return _with_status(report, counted(len(gaps), "gap"), *_aligned(rows), key, *gaps)


def tune_text(report: TuneData) -> str:
    passed, dropped = len(report.valid_configs), len(report.dropped)
    counts = f"{counted(passed, 'config')} passed, {dropped} dropped"
    if untried := report.planned - passed - dropped:
        counts += f", {untried:,} not tried within the budget"
    rows = [["input", "best config", "best time", "worst time"]] if report.winners else []
    names = labels([*(winner.case for winner in report.winners), *report.noisy])
    for label, winner in zip(names, report.winners):
        config = " ".join(f"{name}={value}" for name, value in winner.parameters.items())
        rows.append([label, config, duration(winner.seconds), duration(winner.slowest_seconds)])
    missing = "Left out" if report.winners else "No best config"
    lines = [
        f"{report.candidate} as {report.op} on {report.target}: {counts}",
        *_aligned(rows),
        *(f"Dropped {config}: {why}" for config, why in list(report.dropped.items())[:20]),
        *(f"Too noisy: {label}" for label in names[len(report.winners) :]),
        f"{missing}: {report.reason}." if report.reason else "",
        f"Saved to {report.saved_to}" if report.saved_to else "",
        "Production will use them once this exact source is promoted." * report.awaits_promotion,
    ]
    return "\n  ".join(filter(None, lines))


def promotion_text(promotion: PromotionData) -> str:
    check = promotion.check
    subject = f"{check.candidate} as {check.op}"
    if promotion.reason:
        why = "" if check.passed else f"\n{check_text(check)}"
        return f"REFUSED  {subject}: {promotion.reason}{why}"
    caveat = ", but not on real hardware" * Target(check.target).is_emulated
    title = "PROMOTED" if promotion.is_written else "NOT WRITTEN"
    lines = [f"{title}  {subject}, checked on {check.target}{caveat}", *promotion.paths]
    return "\n  ".join([*lines, *_covered_calls(promotion), *promotion.notes])


def _scalar(covered: str | list[float]) -> str:
    return covered if isinstance(covered, str) else " to ".join(map(str, dict.fromkeys(covered)))


def _covered_calls(promotion: PromotionData) -> list[str]:
    if not (covered := promotion.covered):
        return []
    shapes = [f"{n}[{', '.join(map(str, axes))}]" for n, axes in covered["shapes"].items()]
    ranks = [f"{n} of rank {', '.join(map(str, each))}" for n, each in covered["ranks"].items()]
    lines = [f"Production will call it only on {'; '.join(shapes or ranks)}"]
    for scalars in filter(None, covered["scalars"]):
        words = ", ".join(f"{name} {_scalar(each)}" for name, each in scalars.items())
        lines.append(f"  {'or ' * (len(lines) > 1)}with {words}")
    is_nvidia = Target(promotion.check.target).family == "cuda"
    larger = ", or a newer chip with at least as much shared memory" * is_nvidia
    return lines + [f"  on {' or '.join(promotion.chips)}{larger}"] * bool(promotion.chips)


def doctor_text(report: DoctorData) -> str:
    lines, topic = [], ""
    for each in report.findings:
        lines += [each.topic] * (each.topic != topic)
        lines.append(f"  {each.name:<18}{each.found}")
        lines += [f"  {'':<18}fix: {each.fix}"] * bool(each.fix)
        topic = each.topic
    return "\n".join(lines)
