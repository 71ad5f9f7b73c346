"""Reports as HTML, in the notebook's own theme. All text goes through `text`."""

from collections.abc import Iterable, Sequence
from html import escape

from workbench.core.reports.bench import BenchData
from workbench.core.reports.check import CheckData
from workbench.core.reports.diff import Diff
from workbench.core.reports.model import ModelData
from workbench.views import bench_summary, check_summary, diff_summary, model_summary
from workbench.views.check_summary import Section, qualified, status_label

# Blue, vermilion, grey and ochre, each shown with its word too, for colour-blind readers.
COLOURS = {"passed": "#0072b2", "failed": "#c84a00", "could_not_run": "#6b6b6b"}
_PARTIAL_COLOUR = "#7d6608"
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
    colour = _PARTIAL_COLOUR if is_partial and status == "passed" else COLOURS[status]
    style = f"background:{colour};color:white;padding:2px 8px;border-radius:3px"
    label = label or status_label(status, is_partial)
    return f'<div style="margin:4px 0"><b style="{style}">{text(label)}</b> {text(words)}</div>'


def code(source: str) -> str:
    style = f"{_MONO};margin:0;line-height:1.35;white-space:pre-wrap;background:none"
    return f'<pre style="{style}">{text(source)}</pre>'


def folded(title: str, body: str) -> str:
    return f'<details><summary style="cursor:pointer">{text(title)}</summary>{body}</details>'


def remarks(lines: Iterable[str]) -> str:
    return "".join(f'<div style="{_DIM}">{text(line)}</div>' for line in lines)


def note(words: str) -> str:
    return panel(remarks([words]))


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


def _details(sections: Iterable[Section], folds: dict[str, str]) -> str:
    """`folds` are HTML, by title. One takes the place of the section that has its title."""
    rows = {
        title: code("\n".join(lines)) if is_code else "<br>".join(map(text, lines))
        for title, lines, is_code in sections
    }
    cell = f"{_CELL};text-align:left;max-width:none"
    body = "".join(
        f'<tr style="background:none"><td style="{cell};{_DIM};white-space:nowrap">{title}</td>'
        f'<td style="{cell}">{content}</td></tr>'
        for title, content in (rows | folds).items()
    )
    return f'<table style="margin:0;font-size:13px;table-layout:auto">{body}</table>'


def check_details(report: CheckData, with_ir: bool = True) -> str:
    folds = {}
    if report.failure and report.failure.test:
        folds["Test"] = folded("a pytest test that reproduces it", code(report.failure.test))
    if report.printed:
        folds["Printed"] = folded("what the candidate printed", code(report.printed))
    if with_ir and report.observations.kernels:
        folds["IR"] = folded("what the compiler generated", _ir(report))
    return _details(check_summary.sections(report), folds)


def model_banner(report: ModelData) -> str:
    return banner(report.status, model_summary.headline(report))


def model_html(report: ModelData) -> str:
    return panel(model_banner(report), model_details(report))


def model_details(report: ModelData) -> str:
    layers = table(model_summary.layer_table(report))
    folds = {"Layers": folded("each layer's own error, and the drift so far", layers)}
    return _details(model_summary.sections(report), folds if report.layers else {})


def unfinished_banner(words: str) -> str:
    return banner("could_not_run", words, "TIMING UNFINISHED")


def bench_html(report: BenchData, is_unfinished: bool = False) -> str:
    headline = qualified(bench_summary.headline(report), report.check)
    top = banner(report.status, headline, is_partial=bool(report.check.narrowed))
    if report.passed and (is_unfinished or len(report.cells) < report.planned):
        subject = check_summary.subject_of(report.check)
        top = unfinished_banner(f"{subject}: some peers or inputs have not been timed")
    return panel(top, table(bench_summary.table(report)), remarks(bench_summary.notes(report)))


def diff_html(diff: Diff) -> str:
    headline = remarks([diff_summary.headline(diff)])
    return panel(table(diff_summary.table(diff)), headline, code(diff.problem))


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
    return panel(table(rows[:6]), rest, _ir(report))


def _ir(report: CheckData) -> str:
    return "".join(
        folded(f"{stage} of {kernel.name} {kernel.variant}", code(source))
        for kernel in report.observations.kernels
        for stage, source in kernel.ir.items()
    )


def profile_html(report: BenchData) -> str:
    """Of the largest input that was timed."""
    if not (profiled := [each for each in report.cells if each.profile]):
        return ""
    largest = max(profiled, key=lambda each: each.bytes)
    rows = [["profiled op or kernel", "calls", "time"]]
    for step in largest.profile:
        rows.append([step.name[:80], str(step.calls), bench_summary.duration(step.seconds)])
    peak = f"Peak memory of one call, with its output: {largest.peak_bytes:,} bytes"
    return panel(remarks([f"{peak}, on {largest.case}."]), table(rows))
