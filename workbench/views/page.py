"""Reports as one HTML file that needs no network."""

import os
from collections.abc import Iterator
from pathlib import Path

import plotly.io

from workbench.core.errors import UsageError
from workbench.core.files import write_atomically
from workbench.core.reports.bench import BenchData
from workbench.core.reports.check import CheckData
from workbench.core.reports.diff import Diff
from workbench.core.reports.model import ModelData
from workbench.views import figures, html

Shown = CheckData | BenchData | Diff | ModelData


def _parts(report: Shown, is_timing_unfinished: bool) -> Iterator[str | figures.Figure]:
    if isinstance(report, CheckData):
        yield html.check_html(report)
        yield html.remarks([", ".join(f"{name} {each}" for name, each in report.versions.items())])
    elif isinstance(report, BenchData):
        yield html.bench_html(report, is_timing_unfinished)
        yield from figures.of_bench(report)
    elif isinstance(report, ModelData):
        yield html.model_html(report)
        yield from figures.of_model(report)
    else:
        yield html.diff_html(report)
        yield from figures.of_diff(report)


def save_html(
    path: str | os.PathLike[str],
    *reports: Shown | None,
    source: str | None = None,
    is_timing_unfinished: bool = False,
) -> Path:
    """Save reports and diffs as one page, with the kernel's `source` if given."""
    body, has_plotly = [], False
    if is_timing_unfinished:
        warning = html.unfinished_banner("This page was saved before the timing ended.")
        body.append(html.panel(warning))
    given = [report for report in reports if report is not None]
    for part in (part for report in given for part in _parts(report, is_timing_unfinished)):
        if isinstance(part, dict):
            plot = {"data": part["data"], "layout": part["layout"]}
            options = {"full_html": False, "validate": False, "include_plotlyjs": not has_plotly}
            part, has_plotly = plotly.io.to_html(plot, part["config"], **options), True
        body.append(f"<div>{part}</div>")
    body += [html.code(source)] if source else []
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Kernel report</title>'
        '<body style="font-family:sans-serif;max-width:1100px;margin:2em auto;'
        'display:grid;gap:1em">'
        f"{''.join(body)}</body></html>"
    )
    try:
        write_atomically(Path(path), page.encode())
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return Path(path)
