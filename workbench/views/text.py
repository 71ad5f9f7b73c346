"""Reports as text, for a terminal."""

from workbench.core.case import DTYPES
from workbench.core.reports.base import Report
from workbench.core.reports.bench import BenchData
from workbench.core.reports.check import CheckData
from workbench.core.reports.coverage import STANDS_IN, CoverageData, Entry
from workbench.core.reports.doctor import DoctorData
from workbench.core.reports.model import ModelData
from workbench.core.reports.promotion import PromotionData
from workbench.core.reports.tune import TuneData
from workbench.views import bench_summary, check_summary, model_summary
from workbench.views.bench_summary import duration, labels
from workbench.views.check_summary import STATUS_WORDS, Section, counted

_MARKS = {"passed": "ok", "failed": "FAIL", "could_not_run": "?"}


def _with_sections(report: Report, headline: str, sections: list[Section]) -> str:
    lines = [f"{STATUS_WORDS[report.status]}  {headline}"]
    for section in sections:
        titles = [section.title, *[""] * len(section.lines)]
        lines += [f"  {title:<11}{line}".rstrip() for title, line in zip(titles, section.lines)]
    return "\n".join(lines)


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
    title = f"{STATUS_WORDS[report.status]}  {bench_summary.headline(report)}"
    return "\n  ".join(
        [title, *_aligned(bench_summary.table(report)), *bench_summary.notes(report)]
    )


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
    key = f"A mark each for {', '.join(dtypes)}; 'reference' is where the reference stands in."
    title = f"{STATUS_WORDS[report.status]}  {counted(len(gaps), 'gap')}"
    return "\n  ".join([title, *_aligned(rows), key, *gaps])


def tune_text(report: TuneData) -> str:
    untried = report.planned - len(report.valid_configs) - len(report.dropped)
    counts = (
        f"{counted(len(report.valid_configs), 'setting')} passed, {len(report.dropped)} dropped"
    )
    counts += f", {untried:,} not tried in the time" if untried else ""
    rows = [["input", "best setting", "its time", "the slowest"]] if report.winners else []
    names = labels([*(winner.case for winner in report.winners), *report.noisy])
    for label, winner in zip(names, report.winners):
        setting = " ".join(f"{name}={value}" for name, value in winner.parameters.items())
        rows.append([label, setting, duration(winner.seconds), duration(winner.slowest_seconds)])
    lines = [
        f"{report.candidate} as {report.op} on {report.target}: {counts}",
        *_aligned(rows),
        *(f"Dropped {setting}: {why}" for setting, why in list(report.dropped.items())[:20]),
        *(f"Too noisy: {label}" for label in names[len(report.winners) :]),
        f"{'Left out' if report.winners else 'No winners'}: {report.reason}." * bool(report.reason),
        f"Saved to {report.saved_to}" if report.saved_to else "",
        "Production takes them once this very source is promoted." * report.awaits_promotion,
    ]
    return "\n  ".join(filter(None, lines))


def promotion_text(promotion: PromotionData) -> str:
    check = promotion.check
    subject = f"{check.candidate} as {check.op}"
    if promotion.reason:
        why = "" if check.passed else f"\n{check_text(check)}"
        return f"REFUSED  {subject}: {promotion.reason}{why}"
    doubt = ", and never on real hardware" if check.target.startswith("fake") else ""
    title = "PROMOTED" if promotion.is_written else "NOT WRITTEN"
    lines = [f"{title}  {subject}, checked on {check.target}{doubt}", *promotion.paths]
    return "\n  ".join([*lines, *_taken(promotion), *promotion.notes])


def _scalar(covered: str | list[float]) -> str:
    return covered if isinstance(covered, str) else " to ".join(map(str, dict.fromkeys(covered)))


def _taken(promotion: PromotionData) -> list[str]:
    if not (covered := promotion.covered):
        return []
    shapes = [f"{n}[{', '.join(map(str, axes))}]" for n, axes in covered["shapes"].items()]
    ranks = [f"{n} of rank {', '.join(map(str, each))}" for n, each in covered["ranks"].items()]
    lines = [f"Production gives it only {'; '.join(shapes or ranks)}"]
    for scalars in filter(None, covered["scalars"]):
        words = ", ".join(f"{name} {_scalar(each)}" for name, each in scalars.items())
        lines.append(f"  {'or ' * (len(lines) > 1)}with {words}")
    larger = ", or a chip no older and no smaller" * ("cuda" in promotion.check.target)
    return lines + [f"  on {' or '.join(promotion.chips)}{larger}"] * bool(promotion.chips)


def doctor_text(report: DoctorData) -> str:
    lines, topic = [], ""
    for each in report.findings:
        lines += [each.topic] * (each.topic != topic)
        lines.append(f"  {each.name:<18}{each.found}")
        lines += [f"  {'':<18}fix: {each.fix}"] * bool(each.fix)
        topic = each.topic
    return "\n".join(lines)
