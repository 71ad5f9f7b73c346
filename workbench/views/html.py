"""Reports as HTML, in the notebook's own theme. All text goes through `text`."""

from collections.abc import Iterable, Sequence
from html import escape

from workbench.core.reports.bench import BenchData
from workbench.core.reports.check import CheckData, rounded
from workbench.core.reports.diff import Diff
from workbench.views import bench_summary, check_summary
from workbench.views.badges import badge, qualified

_MONO = "font-family:var(--jp-code-font-family,monospace);font-size:12px"
_CELL = "padding:1px 12px 1px 0;vertical-align:top;background:none"
_DIM = "color:var(--jp-ui-font-color2,#666)"


def text(words: object) -> str:
    """Inert in HTML. In a span of its own, a dollar sign cannot open a formula."""
    return escape(str(words)).replace("$", "<span>$</span>")


def panel(*parts: str) -> str:
    style = "color:var(--jp-ui-font-color1,#222);font-size:13px;line-height:1.5;overflow-x:auto"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'


def banner(status: str, words: str, label: str = "", is_partial: bool = False) -> str:
    usual, colour = badge(status, is_partial)
    style = f"background:{colour};color:white;padding:2px 8px;border-radius:3px"
    label = label or usual
    return f'<div style="margin:4px 0"><b style="{style}">{text(label)}</b> {text(words)}</div>'


def code(source: str) -> str:
    style = f"{_MONO};margin:0;line-height:1.35;white-space:pre-wrap;background:none"
    return f'<pre style="{style}">{text(source)}</pre>'


def folded(title: str, body: str) -> str:
    return f'<details><summary style="cursor:pointer">{text(title)}</summary>{body}</details>'


def remarks(lines: Iterable[str]) -> str:
    return "".join(f'<div style="{_DIM}">{text(line)}</div>' for line in lines)


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the header, and the first column the labels."""

    def row(tag: str, cells: Sequence[object]) -> str:
        sides = ["left", *["right"] * len(cells)]
        style = f"{_CELL};white-space:nowrap;text-align:"
        inner = "".join(
            f'<{tag} style="{style}{s}">{text(c)}</{tag}>' for s, c in zip(sides, cells)
        )
        return f'<tr style="background:none">{inner}</tr>'

    body = "".join(row("td" if at else "th", cells) for at, cells in enumerate(rows))
    return f'<table style="margin:4px 0;font-size:12px;table-layout:auto">{body}</table>'


def check_banner(report: CheckData) -> str:
    return banner(report.status, check_summary.headline(report), is_partial=bool(report.narrowed))


def check_html(report: CheckData) -> str:
    return panel(check_banner(report), check_details(report))


def section_body(section: check_summary.Section) -> str:
    if section.is_code:
        return code("\n".join(section.lines))
    return "<br>".join(map(text, section.lines))


def check_details(report: CheckData, with_ir: bool = True) -> str:
    rows = []
    for section in check_summary.sections(report):
        body = section_body(section)
        if section.title == "Test" and report.failure:
            body = folded("a pytest test that shows it", code(report.failure.test))
        rows.append((section.title, body))
    if report.printed:
        rows.append(("Printed", folded("what the candidate printed", code(report.printed))))
    if with_ir and report.observations.kernels:
        rows.append(("IR", folded("what the compiler generated", ir_html(report))))
    return titled_rows(rows)


def titled_rows(rows: Iterable[tuple[str, str]]) -> str:
    """Each is our own title, and HTML."""
    cell = f"{_CELL};text-align:left;max-width:none"
    body = "".join(
        f'<tr style="background:none"><td style="{cell};{_DIM};white-space:nowrap">{title}</td>'
        f'<td style="{cell}">{content}</td></tr>'
        for title, content in rows
    )
    return f'<table style="margin:0;font-size:13px;table-layout:auto">{body}</table>'


def unfinished_banner(words: str) -> str:
    return banner("could_not_run", words, "TIMING UNFINISHED")


def bench_html(report: BenchData, is_unfinished: bool = False) -> str:
    headline = qualified(bench_summary.headline(report), report.check)
    top = banner(report.status, headline, is_partial=bool(report.check.narrowed))
    if report.passed and (is_unfinished or len(report.cells) < report.planned):
        subject = check_summary.subject_of(report.check)
        top = unfinished_banner(f"{subject}: some peers or inputs have not been timed")
    return panel(
        top,
        table(bench_summary.table(report)),
        remarks(bench_summary.notes(report)),
    )


def diff_html(diff: Diff) -> str:
    if diff.problem:
        return panel(remarks([f"No values to compare on {diff.case}:"]), code(diff.problem))
    if not diff.worst:
        return panel(remarks([f"On {diff.case}, {diff.output} equals {diff.against} everywhere."]))
    rows = [["worst elements", "candidate", diff.against, "reference", "normalized error"]]
    for each in diff.worst:
        numbers = (f"{number:.7g}" for number in (each.value, each.expected, each.reference))
        rows.append([f"{diff.output}{each.index}", *numbers, rounded(each.error)])
    return panel(table(rows), remarks([f"The tolerance is {diff.allowed:.3g} on {diff.case}."]))


def resources_html(report: CheckData) -> str:
    """What the compiler made of each variant, for a fake GPU."""
    rows = [["kernel", "registers", "spilled bytes", "shared bytes", "warps"]]
    kernels = sorted(report.observations.kernels, key=lambda k: (-k.spilled_bytes, -k.registers))
    for k in kernels:
        sizes = (k.registers, k.spilled_bytes, k.shared_bytes, k.warps)
        rows.append([f"{k.name} {k.variant}"[:90], *(f"{size:,}" for size in sizes)])
    if not kernels:
        return ""
    rest = folded(f"{len(rows) - 6} more variants", table(rows[:1] + rows[6:])) if rows[6:] else ""
    return panel(table(rows[:6]), rest, ir_html(report))


def ir_html(report: CheckData) -> str:
    return "".join(
        folded(f"{stage} of {kernel.name} {kernel.variant}", code(source))
        for kernel in report.observations.kernels
        for stage, source in kernel.ir.items()
    )


def profile_html(report: BenchData) -> str:
    """Of the largest input that was timed."""
    cell = max((cell for cell in report.cells if cell.profile), key=lambda c: c.bytes, default=None)
    if cell is None:
        return ""
    rows = [["what ran, under the profiler", "calls", "time"]]
    rows += [
        [step.name[:80], str(step.calls), bench_summary.duration(step.seconds)]
        for step in cell.profile
    ]
    peak = f"On {cell.case}, a call's tensors peak at {cell.peak_bytes:,} bytes, with its output."
    return panel(remarks([peak]), table(rows))
