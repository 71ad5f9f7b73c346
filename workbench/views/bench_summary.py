"""What a benchmark's report says, in words and a table that its text and HTML forms share."""

from collections import Counter

from workbench.core.case import Case
from workbench.core.reports.bench import BenchData, Measurement, Timing
from workbench.views import check_summary
from workbench.views.check_summary import counted


def duration(seconds: float) -> str:
    if seconds < 1e-6:
        return f"{seconds * 1e9:.3g} ns"
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return (
        f"{seconds * scale:.3g} {unit}"
        if seconds * scale < 999
        else f"{seconds * scale:.0f} {unit}"
    )


def size_in_words(size: int) -> str:
    scale, unit = (2**20, "MiB") if size >= 2**20 else (2**10, "KiB") if size >= 2**10 else (1, "B")
    return f"{size / scale:.4g} {unit}"


def headline(report: BenchData) -> str:
    subject = check_summary.subject_of(report.check)
    if report.status == "could_not_run":
        return f"{subject}: {report.reason}"
    if not report.check.passed:
        return f"{check_summary.headline(report.check)}; a failing kernel wins nothing"
    if report.has_slowed:
        slowed = [
            1 / measurement.speedup
            for measurement in report.cells
            if measurement.is_slowdown and measurement.speedup
        ]
        most = f", by up to {max(slowed):.2f}x" if slowed else ""
        count = counted(len(slowed), "measurement")
        return f"{subject}: slower than at {report.against} in {count}{most}"
    if report.speedup and report.against is not None:
        return f"{subject}: {report.speedup:.2f}x its speed at {report.against}, and no slowdown"
    if not report.passed:
        return f"{subject}: wrong on a timed input, so it wins nothing"
    if report.is_fake:
        ran = check_summary.what_ran(report.check)
        return f"{subject}: a fake target has no timings" + (ran and f"; {ran}")
    outcomes = Counter(measurement.outcome for measurement in report.cells)
    noisy = (
        f"too noisy to call in {outcomes['noisy']} of {counted(len(report.cells), 'measurement')}"
    )
    if report.speedup is None:
        return (
            f"{subject}: right, but {noisy}"
            if outcomes["noisy"]
            else f"{subject}: timed with no peer"
        )
    return (
        f"{subject}: {report.speedup:.2f}x the fastest peer (geometric mean); faster in "
        f"{counted(outcomes['faster'], 'measurement')}, tied in {outcomes['tie']}, "
        f"slower in {outcomes['slower']}"
    ) + f"; {noisy}" * bool(outcomes["noisy"])


def labels(cases: list[Case]) -> list[str]:
    """Each case by the words that tell it from the others."""
    words = [str(case).split() for case in cases]
    shared = set.intersection(*map(set, words)) if len(words) > 1 else set()
    return [" ".join(word for word in each if word not in shared) for each in words]


def _timed(timing: Timing | None) -> str:
    if timing and timing.is_noisy:
        return "noisy"
    return f"{duration(timing.median)} ±{timing.spread:.0%}" if timing else "-"


def _speedup(report: BenchData, measurement: Measurement) -> str:
    if measurement.fault or not report.check.passed:
        return "failing"
    if measurement.is_noisy:
        return "too noisy"
    is_noise = (
        report.against is not None
        and measurement.outcome == "slower"
        and not measurement.is_slowdown
    )
    suffix = (
        ""
        if measurement.outcome == "faster"
        else f" ({'tie' if is_noise else measurement.outcome})"
    )
    return f"{measurement.speedup:.2f}x{suffix}" if measurement.speedup else "-"


def table(report: BenchData) -> list[list[str]]:
    """With its header first; empty if there is nothing to show."""
    rows = list(zip(labels([measurement.case for measurement in report.cells]), report.cells))
    if report.is_fake:
        bounds = [[label, f"{c.bytes:,}", duration(c.bound)] for label, c in rows if c.bound]
        return [["input", "bytes", "roofline bound"], *bounds] if bounds else []
    peers = list(
        dict.fromkeys(peer.name for measurement in report.cells for peer in measurement.peers)
    )
    lines = [["input", report.candidate, *peers, "speed-up", "copy", "of roofline"]]
    for label, measurement in rows:
        timings = {peer.name: peer for peer in measurement.peers}
        lines.append(
            [
                *(
                    label,
                    _timed(measurement.candidate),
                    *(_timed(timings.get(peer)) for peer in peers),
                ),
                *(_speedup(report, measurement), _timed(measurement.copy).partition(" ±")[0]),
                f"{measurement.roofline_share:.0%}" if measurement.roofline_share else "-",
            ]
        )
    return lines if rows else []


def notes(report: BenchData) -> list[str]:
    found = [
        f"Wrong on {measurement.case}: {measurement.fault}"
        for measurement in report.cells
        if measurement.fault
    ][:3]
    if failure := report.check.failure:
        found = [f"The check fails on {failure.first.case}: {failure.first.detail}"]
    if noisy := [measurement for measurement in report.cells if measurement.is_noisy]:
        is_busy = any(
            t and t.is_disturbed
            for measurement in noisy
            for t in (measurement.candidate, *measurement.peers)
        )
        why = "threads had to wait for a core" if is_busy else "the samples scatter too widely"
        found.append(
            f"There is no ratio for {counted(len(noisy), 'measurement')}, in which {why}. "
            "Time it again when the machine is idle."
        )
    if report.check.passed and report.check.narrowed:
        found.append(f"The check was partial: {report.check.narrowed}.")
    if any(measurement.bound for measurement in report.cells) and report.is_fake:
        found.append(
            "A bound is the least time that the chip's published rates allow; nothing was measured."
        )
    for name, count in Counter(
        name for measurement in report.cells for name in measurement.left_out
    ).items():
        why = next(
            measurement.left_out[name]
            for measurement in report.cells
            if name in measurement.left_out
        )
        found.append(f"{name} is left out of {counted(count, 'measurement')}: {why}")
    for crossover in report.crossovers() if report.check.world_size else ():
        found.append(
            f"In {crossover.dtype}, {crossover.faster_above} overtakes {crossover.faster_below} "
            f"between {size_in_words(crossover.below)} and {size_in_words(crossover.above)}."
        )
    if len(report.cells) > 1:
        shared = set.intersection(
            *(set(str(measurement.case).split()) for measurement in report.cells)
        )
        words = [word for word in str(report.cells[0].case).split() if word in shared]
        found += [f"Every input has {' '.join(words)}."] if words else []
    if len({measurement.ran_on for measurement in report.cells if measurement.ran_on}) > 1:
        found.append("Inputs ran on several devices: compare along a row, not down a column.")
    if report.first_call:
        found.append(
            f"The first call took {duration(report.first_call)}, with any loading and compiling."
        )
    return [*found, f"Ran on {report.ran_on}."] if report.ran_on else found
