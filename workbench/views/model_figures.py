"""A whole-model comparison's plots."""

import math
from html import escape
from typing import Any

import numpy as np

from workbench.core.reports.model import KL_MARGIN, ModelData
from workbench.views.badges import COLOURS
from workbench.views.figures import INK, Figure, packed, styled, titled

_SOUND, _FAULTY = COLOURS["passed"], COLOURS["failed"]
_LEGEND = {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"}
_HUGE = 1e3  # Where a drift or a KL that is not finite is drawn.


def _drawn(value: float) -> float | None:
    """On a logarithmic axis, which has no zero."""
    return (value or None) if math.isfinite(value) else _HUGE


def drift(report: ModelData) -> Figure:
    names = [escape(each.block) for each in report.drift]

    def line(name: str, values: list[float], **style: Any) -> dict[str, Any]:
        hover = "%{text}<br>%{y:.2g}<extra></extra>"
        shown = {"y": [*map(_drawn, values)], "text": names, "hovertemplate": hover}
        return {"type": "scatter", "mode": "lines", "name": name, "line": style} | shown

    traces = [
        line("rounding noise", [d.noise for d in report.drift], color=INK, dash="dash"),
        line(
            "worst token", [max(d.tokens) for d in report.drift], color=_SOUND, width=1, dash="dot"
        ),
        line("median token", [d.median for d in report.drift], color=_SOUND, width=2.5),
    ]
    blocks = {
        at: _drawn(d.median)
        for at, d in enumerate(report.drift)
        if any(d.holds(layer) for layer, _ in report.at_fault)
    }
    if blocks:
        marker = {"color": _FAULTY, "symbol": "x", "size": 10}
        marks = {"x": list(blocks), "y": list(blocks.values()), "hoverinfo": "skip"}
        traces.append(
            {"type": "scatter", "mode": "markers", "name": "at fault", "marker": marker} | marks
        )
    y = titled("drift over the token's length", type="log", exponentformat="power", dtick=1)
    return styled("Drift from the unpatched model", traces, titled("block"), y, legend=_LEGEND)


def drift_by_token(report: ModelData) -> Figure:
    grid = np.full((len(report.drift), max(len(each.tokens) for each in report.drift)), np.nan)
    for row, each in zip(grid, report.drift):
        row[: len(each.tokens)] = np.log10(np.clip(each.tokens, 1e-8, _HUGE))
    decades = list(range(math.floor(np.nanmin(grid)), math.ceil(np.nanmax(grid)) + 1))
    trace = {
        "type": "heatmap",
        "z": packed(grid.T),
        "customdata": packed(10**grid.T),
        "hovertemplate": "block %{x}, token %{y}<br>%{customdata:.2g}<extra></extra>",
        "colorscale": "Cividis",
        "colorbar": {
            "tickvals": decades,
            "ticktext": [f"{10.0**d:g}" for d in decades],
            "thickness": 12,
        },
    }
    return styled(
        "Drift of each token", [trace], titled("block"), titled("token", autorange="reversed")
    )


def bisection(report: ModelData) -> Figure:
    assert report.noise
    steps, limit = report.bisection, KL_MARGIN * report.noise.kl
    labels = [escape(f"{at + 1}. {step.swapped}") for at, step in enumerate(steps)]
    traces: list[Any] = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": name,
            # A run with no error at all is drawn far below the limit.
            "x": [_drawn(step.kl) or limit / 1000 for step in steps if step.passed == passed],
            "y": [label for label, step in zip(labels, steps) if step.passed == passed],
            "marker": {"color": colour, "symbol": symbol, "size": 9},
        }
        for name, passed, colour, symbol in (
            ("passes", True, _SOUND, "circle"),
            ("fails", False, _FAULTY, "x"),
        )
    ]
    rule = {
        "x": [limit, limit],
        "y": [labels[0], labels[-1]],
        "line": {"color": INK, "dash": "dash"},
    }
    traces.append({"type": "scatter", "mode": "lines", "name": "the limit"} | rule)
    x = titled("KL, with only these layers swapped", type="log", exponentformat="power", dtick=1)
    y = {"categoryorder": "array", "categoryarray": labels, "autorange": "reversed", "dtick": 1}
    return styled("Bisection", traces, x, y, legend=_LEGEND, height=110 + 18 * len(steps))


def of_model(report: ModelData) -> list[Figure]:
    has_drift = any(any(each.tokens) for each in report.drift)
    found = [drift(report), drift_by_token(report)] if has_drift else []
    return found + ([bisection(report)] if report.bisection else [])
