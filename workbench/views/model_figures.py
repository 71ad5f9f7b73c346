"""A whole-model comparison's plots."""

import math
from html import escape
from typing import Any

import numpy as np

from workbench.core.reports.model import KL_MARGIN, ModelData
from workbench.views import figures
from workbench.views.figures import INK, LEGEND_ABOVE, Figure, marker, scatter, styled, titled
from workbench.views.html import COLOURS

_PASSED, _FAILED = COLOURS["passed"], COLOURS["failed"]
_LOGARITHMIC = {"type": "log", "exponentformat": "power", "dtick": 1}
_HUGE = 1e3  # Where a drift or a KL that is not finite is drawn.


def _drawn(value: float) -> float | None:
    """On a logarithmic axis, which has no zero."""
    return (value or None) if math.isfinite(value) else _HUGE


def drift(report: ModelData) -> Figure:
    blocks = report.drift
    hover = {"text": [escape(each.block) for each in blocks]}

    def line(name: str, values: list[float], **style: Any) -> figures.Trace:
        trace = scatter(name, range(len(blocks)), map(_drawn, values), "lines", line=style, **hover)
        return trace | {"hovertemplate": "%{text}<br>%{y:.2g}<extra></extra>"}

    traces = [
        line("rounding noise", [d.noise for d in blocks], color=INK, dash="dash"),
        line("worst token", [max(d.tokens) for d in blocks], color=_PASSED, width=1, dash="dot"),
        line("median token", [d.median for d in blocks], color=_PASSED, width=2.5),
    ]
    layers = [layer for layer, _ in report.at_fault]
    if faulty := [at for at, each in enumerate(blocks) if any(map(each.holds, layers))]:
        y, cross = (_drawn(blocks[at].median) for at in faulty), marker(_FAILED, "x", 10)
        traces.append(scatter("at fault", faulty, y, "markers", marker=cross, hoverinfo="skip"))
    axes = titled("block"), titled("relative L2 error", **_LOGARITHMIC)
    return styled("Drift from the unpatched model", traces, *axes, legend=LEGEND_ABOVE)


def drift_by_token(report: ModelData) -> Figure:
    grid = np.full((len(report.drift), max(len(each.tokens) for each in report.drift)), np.nan)
    for row, each in zip(grid, report.drift):
        row[: len(each.tokens)] = np.log10(np.clip(each.tokens, 1e-8, _HUGE))
    decades = list(range(math.floor(np.nanmin(grid)), math.ceil(np.nanmax(grid)) + 1))
    ticks = [f"{10.0**d:g}" for d in decades]
    trace = {
        "type": "heatmap",
        "z": figures.encoded(grid.T),
        "customdata": figures.encoded(10**grid.T),
        "hovertemplate": "block %{x}, token %{y}<br>%{customdata:.2g}<extra></extra>",
        "colorscale": "Cividis",
        "colorbar": {"tickvals": decades, "ticktext": ticks, "thickness": 12},
    }
    axes = titled("block"), titled("token", autorange="reversed")
    return styled("Drift of each token", [trace], *axes)


def bisection(report: ModelData) -> Figure:
    assert report.noise
    limit = KL_MARGIN * report.noise.kl
    steps = {escape(f"{at}. {each.swapped}"): each for at, each in enumerate(report.bisection, 1)}

    def points(name: str, passed: bool, colour: str, symbol: str) -> figures.Trace:
        # A run with no error at all is drawn far below the tolerance.
        kl = {n: _drawn(s.kl) or limit / 1000 for n, s in steps.items() if s.passed == passed}
        return scatter(name, kl.values(), kl, "markers", marker=marker(colour, symbol, 9))

    labels, dashed = list(steps), {"color": INK, "dash": "dash"}
    traces = [
        points("passes", True, _PASSED, "circle"),
        points("fails", False, _FAILED, "x"),
        scatter("tolerance", [limit, limit], [labels[0], labels[-1]], "lines", line=dashed),
    ]
    x = titled("KL divergence, with only these layers swapped", **_LOGARITHMIC)
    y = {"categoryorder": "array", "categoryarray": labels, "autorange": "reversed", "dtick": 1}
    return styled("Bisection", traces, x, y, legend=LEGEND_ABOVE, height=110 + 18 * len(steps))


def of_model(report: ModelData) -> list[Figure]:
    has_drift = any(any(each.tokens) for each in report.drift)
    found = [drift(report), drift_by_token(report)] if has_drift else []
    return found + ([bisection(report)] if report.bisection else [])
