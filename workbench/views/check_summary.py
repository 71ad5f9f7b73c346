"""What a check's report says, in words that its text and HTML forms share."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from workbench.core.chips import CompiledKernel
from workbench.core.reports.base import counted
from workbench.core.reports.check import CaseResult, CheckData, Observations
from workbench.core.targets import Target

STATUS_WORDS = {"passed": "PASSED", "failed": "FAILED", "could_not_run": "COULD NOT RUN"}
PARTIAL = "a partial check"  # The history stores these words, and knows such a run by them.
_LONGEST_TEST = 16  # In lines.


class Section(NamedTuple):
    title: str
    lines: list[str]
    is_code: bool = False


def status_label(status: str, is_partial: bool = False) -> str:
    """A partial check never looks like a full one."""
    return STATUS_WORDS[status] + " (partial)" * (is_partial and status == "passed")


def qualified(headline: str, check: CheckData) -> str:
    """With what the check left out, unless the headline says so already."""
    is_silent = check.passed and check.narrowed and PARTIAL not in headline
    return f"{headline} ({PARTIAL}: {check.narrowed})" if is_silent else headline


def subject_of(report: CheckData) -> str:
    ranks = f" with {report.world_size} ranks" if report.world_size else ""
    return f"{report.candidate} as {report.op} on {report.target}{ranks}"


def headline(report: CheckData) -> str:
    subject = subject_of(report)
    if report.failure:
        names = [cause.name for cause in report.failure.causes]
        return f"{subject}: {', '.join(names) or report.failure.first.kind.replace('_', ' ')}"
    if not report.passed:
        return f"{subject}: {report.reason.splitlines()[0] if report.reason else 'unfinished'}"
    skipped = len(report.with_status("skipped"))
    ran = counted(len(report.results) - skipped, "case")
    ran += f", {skipped} skipped" if skipped else ""
    ran += report.narrowed and f" ({PARTIAL}: {report.narrowed})"
    return "; ".join(filter(None, [f"{subject}: {ran}", what_ran(report)]))


def what_ran(report: CheckData) -> str:
    # An empty input needs no kernel.
    empty = sum(r.case.calls for r in report.with_status("passed") if not r.elements)
    return kernels_that_ran(report.target, report.observations, empty)


def kernels_that_ran(target: str, seen: Observations, empty_calls: int = 0) -> str:
    """On a fake device, whose name alone would suggest that kernels for it were checked."""
    if not Target(target).is_emulated:
        return ""
    if not seen.launches:
        return "no kernel ran, only torch on the CPU"
    first, *others = seen.launches
    kernels = f"{first} and {counted(len(others), 'other kernel')}" if others else first
    if (launched := seen.launching_calls) >= (calls := seen.calls - empty_calls):
        return f"{kernels} ran"
    return f"{kernels} ran in only {launched:,} of {calls:,} calls, and torch in the rest"


def sections(report: CheckData) -> list[Section]:
    found = [
        *_failure(report),
        Section("Why", report.reason.splitlines()[1:], is_code=True),
        Section("Covered", _coverage(report) if report.passed else []),
        Section("Results", _results(report) if report.passed else []),
        Section("Skipped", _skipped(report.with_status("skipped"))),
        Section("Compiled", _compiled(report.observations.kernels)),
        Section("Mocked", [f"{n} ×{c}" for n, c in report.observations.mocked_calls.items()]),
        Section("Overrides", [_listed(seen)] if (seen := report.observations.attributes) else []),
        Section("Notes", report.observations.notes),
        Section("Ran on", [report.ran_on] if report.ran_on else []),
    ]
    return [section for section in found if section.lines]


def _failure(report: CheckData) -> list[Section]:
    if not (failure := report.failure):
        return []
    failed = len(report.with_status("failed"))
    others = [f"{failed} of {len(report.results)} cases failed"] if failed > 1 else []
    smallest = [str(failure.smallest.case), *(f"{n}: {v}" for n, v in failure.inputs.items())]
    if failure.smallest != failure.first:
        smallest += failure.smallest.detail.splitlines()[:1]
    test = failure.test.splitlines()
    return [
        Section("Case", [str(failure.first.case), *others]),
        Section("Found", failure.first.detail.splitlines(), is_code="\n" in failure.first.detail),
        Section("Looks like", [f"{cause.name}: {cause.evidence}" for cause in failure.causes]),
        Section("Smallest", smallest if failure.inputs else []),
        Section("Test", test if len(test) <= _LONGEST_TEST else ["see report.failure.test"], True),
    ]


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, dict.fromkeys(values)))


def _coverage(report: CheckData) -> list[str]:
    cases = [result.case for result in report.with_status("passed")]
    settings, fixed = list[str](), list[str]()
    for name in dict.fromkeys(name for case in cases for name, _ in case.settings):
        seen = [*dict.fromkeys(v for case in cases for each, v in case.settings if each == name)]
        if are_numbers := all(isinstance(value, int | float) for value in seen):
            seen.sort()
        text = f"{seen[0]} to {seen[-1]:,}" if are_numbers and len(seen) > 4 else _listed(seen)
        (fixed if len(seen) == 1 and not report.restriction else settings).append(f"{name} {text}")
    lines = [_listed(case.dtype for case in cases) + ("; with gradients" * report.backward)]
    lines += ["; ".join(settings)] if settings else []
    lines += [f"fixed: {'; '.join(fixed)}"] if fixed else []
    if report.target != "meta":
        lines.append(f"values: {_listed(case.values for case in cases)}")
    if modes := _listed(case.mode for case in cases if case.mode != "eager"):
        lines.append(f"modes: eager, {modes}")
    ranks = _listed(f"{rank}-D" for rank in sorted({case.rank for case in cases} - {2}))
    return [*lines, f"layouts: {_listed(case.layout for case in cases)}" + (ranks and f"; {ranks}")]


def _results(report: CheckData) -> list[str]:
    lines = []
    if worst := report.worst_case():
        error = f"normalized error {worst.error:.3g} (tolerance {worst.allowed:.3g})"
        lines.append(f"worst case: {error}, on {worst.case}")
    if (share := report.identical_share) is not None:
        percent = 100 if share == 1 else min(100 * share, 99.9)
        lines.append(f"{percent:.3g}% of elements match the reference bit for bit")
    if report.repeats is not None:
        lines.append(f"repeated calls gave {'the same' if report.repeats else 'different'} results")
    if report.batch_invariant is not None and report.repeats:
        verb = "did not depend" if report.batch_invariant else "depended"
        lines.append(f"a row's result {verb} on the rest of its batch")
    return lines


def _skipped(results: list[CaseResult]) -> list[str]:
    reasons = Counter(result.detail.partition(" (")[0] for result in results)
    firsts = {result.detail.partition(" (")[0]: result for result in reversed(results)}
    return [
        f"{counted(count, 'case')}, such as {firsts[reason].case}: {firsts[reason].detail}"
        for reason, count in reasons.items()
    ]


def _compiled(kernels: list[CompiledKernel]) -> list[str]:
    lines = []
    for name in dict.fromkeys(kernel.name for kernel in kernels):
        variants = [kernel for kernel in kernels if kernel.name == name]
        worst = max(variants, key=lambda kernel: kernel.spilled_bytes)
        spills = f"spills {worst.spilled_bytes:,} bytes at {worst.variant}"
        lines.append(
            f"{name}, {counted(len(variants), 'variant')}: "
            f"up to {max(kernel.registers for kernel in variants)} registers and "
            f"{max(kernel.shared_bytes for kernel in variants):,} bytes of shared memory; "
            f"{spills if worst.spilled_bytes else 'no spills'}"
        )
    return lines
