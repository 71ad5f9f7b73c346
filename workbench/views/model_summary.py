"""What a whole-model comparison says, in words that its text and HTML forms share."""

from collections import Counter, defaultdict

from workbench.core.reports.base import counted
from workbench.core.reports.bench import LEAST_NOISE
from workbench.core.reports.check import rounded
from workbench.core.reports.model import DRIFT_MARGIN, KL_MARGIN, TOP_K, LayerResult, ModelData
from workbench.views.check_summary import Section, kernels_that_ran

_MOST_LISTED = 5


def _share_of_tolerance(result: LayerResult) -> float:
    return (result.error or 0) / (result.allowed or 1)


def _at_fault(report: ModelData) -> str:
    ops = " and ".join(dict.fromkeys(op for _, op in report.at_fault))
    first, others = report.at_fault[0][0], len(report.at_fault) - 1
    return f"{ops} in {first}" + (f" and {counted(others, 'other layer')}" if others else "")


def headline(report: ModelData) -> str:
    subject = f"{report.model} on {report.target}, {'compiled' if report.compiled else 'eager'}"
    if report.passed:
        ran = sum(result.error is not None for result in report.layers)
        kernels = kernels_that_ran(report.target, report.observations)
        return f"{subject}: {counted(ran, 'swapped layer')}" + (kernels and f"; {kernels}")
    if report.at_fault:
        return f"{subject}: {_at_fault(report)}"
    if report.never_ran:
        return f"{subject}: {', '.join(report.never_ran)} never ran"
    words = report.failure or report.reason or "the output differs by more than rounding noise"
    return f"{subject}: {words.splitlines()[0]}"


def _calls(report: ModelData) -> list[str]:
    by_op = defaultdict(list)
    for result in report.layers:
        by_op[result.op].append(result)
    lines = []
    for op, results in by_op.items():
        calls = sum((Counter(result.calls) for result in results), Counter[str]())
        ran = ", ".join(f"{count:,} by {name}" for name, count in calls.items()) or "no calls"
        worst = max(results, key=_share_of_tolerance)
        if worst.error is not None and worst.allowed:
            error, allowed = rounded(worst.error), rounded(worst.allowed)
            ran += f"; worst normalized error {error} (tolerance {allowed})"
        lines.append(f"{op} in {counted(len(results), 'layer')}: {ran}")
    return lines


def _faults(report: ModelData) -> list[str]:
    faulty = [result for result in report.layers if result.fault]
    lines = [line for r in faulty[:_MOST_LISTED] for line in f"{r.layer}: {r.fault}".splitlines()]
    return lines + [f"and {len(faulty) - _MOST_LISTED} more"] * (len(faulty) > _MOST_LISTED)


def _output(report: ModelData) -> list[str]:
    if not (report.output and report.noise):
        return []
    ours, noise = report.output, report.noise
    verdict = "within" if report.output_passed else "outside"
    return [
        f"{verdict} the model's own rounding noise, over {counted(report.positions, 'position')}",
        f"KL divergence {ours.kl:.2g} (tolerance {KL_MARGIN * noise.kl:.2g}); relative error of "
        f"the logits {ours.drift:.2g} (tolerance {DRIFT_MARGIN * noise.drift:.2g})",
        f"top-1 agreement {ours.top_1:.0%}, top-{TOP_K} {ours.top_k:.0%} "
        f"(with rounding noise alone, {noise.top_1:.0%} and {noise.top_k:.0%})",
    ]


def _text(report: ModelData) -> list[str]:
    if not (report.before and report.after):
        return []
    if (at := report.first_difference) is None:
        return [f"the same {counted(len(report.after.tokens), 'token')}: {report.after.text!r}"]
    note = ", which rounding alone can cause" if report.passed else ""
    return [
        f"differs from generated token {at + 1} on{note}",
        f"before: {report.before.text!r}",
        f"after:  {report.after.text!r}",
    ]


def _speed(report: ModelData) -> list[str]:
    before, after = report.before, report.after
    if not (before and after):
        return []
    if before.is_noisy or after.is_noisy:
        return ["too noisy to compare; time it again when the machine is idle"]
    if not (ratio := report.speedup):
        return []
    copies = ", including copies to and from the device" * (report.target != "cpu")
    is_tie = abs(ratio - 1) <= max(LEAST_NOISE, before.spread + after.spread)
    lines = [
        f"{before.tokens_per_second:.1f} tokens/s before, and {after.tokens_per_second:.1f} "
        f"after ({'a tie' if is_tie else f'{ratio:.2f}x'}){copies}"
    ]
    if shares := report.time_shares:
        shares = shares | {"all else": 1 - sum(shares.values())}
        listed = ", ".join(f"{op} {share:.0%}" for op, share in shares.items())
        lines.append(f"share of an unfused eager step: {listed}")
    return lines


def _left(report: ModelData) -> list[str]:
    by_reason = defaultdict(list)
    for layer, reason in report.left.items():
        by_reason[reason].append(layer)
    return [
        f"{layers[0]}{f' and {len(layers) - 1} more' * (len(layers) > 1)}: {reason}"
        for reason, layers in by_reason.items()
    ]


def _bisection(report: ModelData) -> list[str]:
    lines = [
        f"{'pass' if s.passed else 'FAIL'}  KL {s.kl:<8.2g} {s.swapped}" for s in report.bisection
    ]
    if report.bisection and report.bisection[0].passed and report.compiled:
        lines.append("it passes in eager mode, so the fault appears only under torch.compile")
    return lines


def sections(report: ModelData) -> list[Section]:
    cast = f", and {report.device_dtype} on the device" * (report.device_dtype != report.dtype)
    found = [
        Section("Why", (report.failure or report.reason).splitlines()[1:], is_code=True),
        Section("Never ran", [f"{text}: {why}" for text, why in report.never_ran.items()]),
        Section("Faults", _faults(report)),
        Section("Calls", _calls(report)),
        Section("Output", _output(report)),
        Section("Bisection", _bisection(report), is_code=True),
        Section("Text", _text(report)),
        Section("Speed", _speed(report)),
        Section("Overrides", report.observations.attributes),
        Section("Unpatched", _left(report)),
        Section("Ran on", [f"{report.ran_on}; {report.dtype}{cast}"] * bool(report.ran_on)),
    ]
    return [section for section in found if section.lines]


def layer_table(report: ModelData) -> list[list[str]]:
    rows = [["layer", "op", "calls", "normalized error", "tolerance", "drift so far"]]
    for result in report.layers:
        calls = ", ".join(f"{count} {name}" for name, count in result.calls.items())
        errors = ("" if each is None else rounded(each) for each in (result.error, result.allowed))
        drift = "" if result.drift is None else f"{result.drift:.2g}"
        name = result.layer + " (fails)" * bool(result.fault)
        rows.append([name, result.op, calls, *errors, drift])
    return rows
