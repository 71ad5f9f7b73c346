"""What a benchmark's report says, in words and a table that its text and HTML forms share."""

from collections import Counter
from collections.abc import Iterator

from workbench.core.case import Case
from workbench.core.reports.base import counted
from workbench.core.reports.bench import BenchData, Measurement, Timing
from workbench.views import check_summary


def duration(seconds: float) -> str:
    units = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))
    scale, unit = next((each for each in units if seconds >= each[0]), (1e-9, "ns"))
    return f"{seconds / scale:{'.3g' if seconds / scale < 999 else '.0f'}} {unit}"


def size_in_words(size: int) -> str:
    scale, unit = (2**20, "MiB") if size >= 2**20 else (2**10, "KiB") if size >= 2**10 else (1, "B")
    return f"{size / scale:.4g} {unit}"


def headline(report: BenchData) -> str:
    if report.check.failure:
        return f"{check_summary.headline(report.check)}; it fails the check, so it has no speed-up"
    return f"{check_summary.subject_of(report.check)}: {_outcome(report)}"


def _outcome(report: BenchData) -> str:
    if report.status == "could_not_run":
        return report.reason
    if report.has_slowed:
        slowed = [1 / each.speedup for each in report.cells if each.is_slowdown and each.speedup]
        most = f", by up to {max(slowed):.2f}x" if slowed else ""
        return f"slower than at {report.against} in {counted(len(slowed), 'measurement')}{most}"
    if report.speedup and report.against is not None:
        return f"{report.speedup:.2f}x its speed at {report.against}, and no slowdown"
    if not report.passed:
        return "wrong on a timed input, so it has no speed-up"
    if report.is_fake:
        ran = check_summary.what_ran(report.check)
        return "a fake target has no timings" + (ran and f"; {ran}")
    outcomes, count = Counter(each.outcome for each in report.cells), len(report.cells)
    noisy = f"too noisy to compare in {outcomes['noisy']} of {counted(count, 'measurement')}"
    if report.speedup is None:
        return f"correct, but {noisy}" if outcomes["noisy"] else "timed with no peer"
    return (
        f"{report.speedup:.2f}x the fastest peer (geometric mean); faster in "
        f"{counted(outcomes['faster'], 'measurement')}, tied in {outcomes['tie']}, "
        f"slower in {outcomes['slower']}"
    ) + f"; {noisy}" * bool(outcomes["noisy"])


def _shared_words(cases: list[Case]) -> list[str]:
    first, *others = [str(case).split() for case in cases] or [[]]
    return [word for word in first if others and all(word in each for each in others)]


def labels(cases: list[Case]) -> list[str]:
    """Each case by the words that tell it from the others."""
    shared = _shared_words(cases)
    return [" ".join(word for word in str(case).split() if word not in shared) for case in cases]


def _timed(timing: Timing | None) -> str:
    if timing and timing.is_noisy:
        return "noisy"
    return f"{duration(timing.median)} ±{timing.spread:.0%}" if timing else "-"


def _speedup(report: BenchData, measurement: Measurement) -> str:
    if measurement.fault or not report.check.passed:
        return "failing"
    if not (ratio := measurement.speedup):
        return "too noisy" if measurement.is_noisy else "-"
    outcome = measurement.outcome
    if outcome == "slower" and report.against is not None and not measurement.is_slowdown:
        outcome = "tie"
    return f"{ratio:.2f}x" + f" ({outcome})" * (outcome != "faster")


def table(report: BenchData) -> list[list[str]]:
    """With its header first; empty if there is nothing to show."""
    rows = list(zip(labels([each.case for each in report.cells]), report.cells))
    if report.is_fake:
        bounds = [[label, f"{m.bytes:,}", duration(m.bound)] for label, m in rows if m.bound]
        return [["input", "bytes", "roofline bound"], *bounds] if bounds else []
    peers = dict.fromkeys(peer.name for each in report.cells for peer in each.peers)
    lines = [["input", report.candidate, *peers, "speed-up", "memcpy", "% of peak"]]
    for label, each in rows:
        timings = (peers | {peer.name: peer for peer in each.peers}).values()
        times, copy = map(_timed, (each.candidate, *timings)), _timed(each.copy).partition(" ±")[0]
        share = f"{each.roofline_share:.0%}" if each.roofline_share else "-"
        lines.append([label, *times, _speedup(report, each), copy, share])
    return lines if rows else []


def notes(report: BenchData) -> Iterator[str]:
    measured = report.cells
    if failure := report.check.failure:
        yield f"The check fails on {failure.first.case}: {failure.first.detail}"
    else:
        yield from [f"Wrong on {each.case}: {each.fault}" for each in measured if each.fault][:3]
    if noisy := [each for each in measured if each.is_noisy]:
        is_busy = any(t and t.is_disturbed for each in noisy for t in (each.candidate, *each.peers))
        why = "threads had to wait for a core" if is_busy else "the samples vary too much"
        yield (
            f"There is no speed-up for {counted(len(noisy), 'measurement')}, in which {why}. "
            "Time it again when the machine is idle."
        )
    if report.check.passed and report.check.narrowed:
        yield f"The check was partial: {report.check.narrowed}."
    if report.is_fake and any(each.bound for each in measured):
        yield "A bound is the least time that the chip's peak rates allow; nothing was measured."
    for name in dict.fromkeys(name for each in measured for name in each.left_out):
        reasons = [each.left_out[name] for each in measured if name in each.left_out]
        yield f"{name} is left out of {counted(len(reasons), 'measurement')}: {reasons[0]}"
    for crossover in report.crossovers() if report.check.world_size else ():
        yield (
            f"In {crossover.dtype}, {crossover.faster_above} overtakes {crossover.faster_below} "
            f"between {size_in_words(crossover.below)} and {size_in_words(crossover.above)}."
        )
    if shared := _shared_words([each.case for each in measured]):
        yield f"Every input has {' '.join(shared)}."
    if len({each.ran_on for each in measured if each.ran_on}) > 1:
        yield "Inputs ran on several devices: compare along a row, not down a column."
    if report.first_call:
        yield f"The first call took {duration(report.first_call)}, with any loading and compiling."
    if report.ran_on:
        yield f"Ran on {report.ran_on}."
