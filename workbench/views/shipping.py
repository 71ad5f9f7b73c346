"""A sweep's and a promotion's report, as text."""

from workbench.shipping.promotion import Promotion
from workbench.timing.tuning import TuneReport
from workbench.views.bench_summary import duration, labels
from workbench.views.bench_text import aligned
from workbench.views.check_summary import counted


def tune_text(report: TuneReport) -> str:
    untried = report.planned - len(report.sound) - len(report.dropped)
    counts = f"{counted(len(report.sound), 'setting')} passed, {len(report.dropped)} dropped"
    counts += f", {untried:,} not tried in the time" if untried else ""
    rows = [["input", "best setting", "its time", "the slowest"]] if report.winners else []
    for label, winner in zip(labels([winner.case for winner in report.winners]), report.winners):
        setting = " ".join(f"{name}={value}" for name, value in winner.parameters.items())
        rows.append([label, setting, duration(winner.seconds), duration(winner.slowest_seconds)])
    lines = [
        f"{report.candidate} as {report.op} on {report.target}: {counts}",
        *aligned(rows),
        *(f"Dropped {setting}: {why}" for setting, why in list(report.dropped.items())[:20]),
        f"No winners: {report.reason}." if report.reason else "",
        f"Saved to {report.saved_to}" if report.saved_to else "",
    ]
    return "\n  ".join(filter(None, lines))


def promotion_text(promotion: Promotion) -> str:
    check = promotion.check
    subject = f"{check.candidate} as {check.op}"
    if promotion.reason:
        return f"REFUSED  {subject}: {promotion.reason}" + ("" if check.passed else f"\n{check}")
    doubt = ", and never on real hardware" if check.target.startswith("fake") else ""
    title = "PROMOTED" if promotion.is_written else "NOT WRITTEN"
    return "\n  ".join([f"{title}  {subject}, checked on {check.target}{doubt}", *promotion.paths])
