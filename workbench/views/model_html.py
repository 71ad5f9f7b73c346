"""A whole-model comparison as HTML."""

from workbench.core.reports.model import ModelData
from workbench.views import html, model_summary


def model_details(report: ModelData) -> str:
    rows = [
        (section.title, html.section_body(section)) for section in model_summary.sections(report)
    ]
    if report.layers:
        table = html.table(model_summary.layer_table(report))
        rows.append(("Layers", html.folded("each layer's own error, and the drift so far", table)))
    return html.titled_rows(rows)


def model_html(report: ModelData) -> str:
    return html.panel(
        html.banner(report.status, model_summary.headline(report)), model_details(report)
    )
