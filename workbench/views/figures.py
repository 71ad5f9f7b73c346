"""Plotly figures, as plain JSON. They have no background, so they suit any theme."""

import base64
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from html import escape
from itertools import cycle
from typing import Any

import numpy as np

from workbench.core.reports.bench import BenchData
from workbench.core.reports.diff import ULP_EDGES, Diff
from workbench.core.reports.model import KL_MARGIN, ModelData
from workbench.views.bench_summary import duration, labels, size_in_words
from workbench.views.html import COLOURS

Figure = dict[str, Any]
Trace = dict[str, Any]
# Okabe and Ito's colours, which colour-blind readers tell apart.
_SERIES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "x")
_INK, _GRID = "#858585", "rgba(133,133,133,0.25)"
LEGEND_ABOVE = {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"}
_SPECIALS = ((1, "infinity", "#000000", "square"), (2, "NaN", "#e0007a", "x"))
_DECADES_BELOW, _DECADES_ABOVE = 2, 3
_LIMIT = _DECADES_BELOW / (_DECADES_BELOW + _DECADES_ABOVE)
_ERROR_COLOURS = [[0, "#eef5fb"], [_LIMIT, "#6aaed6"], [_LIMIT, "#f5a623"], [1, "#8c2d04"]]
_PASSED, _FAILED = COLOURS["passed"], COLOURS["failed"]
_LOGARITHMIC = {"type": "log", "exponentformat": "power", "dtick": 1}
_HUGE = 1e3  # Where a drift or a KL that is not finite is drawn.


def styled(
    title: str, traces: list[Any], x: dict[str, Any], y: dict[str, Any], **more: Any
) -> Figure:
    axis = {"gridcolor": _GRID, "linecolor": _GRID, "zeroline": False, "automargin": True}
    layout = {
        "title": {"text": escape(title, False), "x": 0, "xref": "paper", "font": {"size": 13}},
        "xaxis": axis | x,
        "yaxis": axis | y,
        "height": 280,
        "showlegend": True,
        "margin": {"l": 50, "r": 10, "t": 36, "b": 40},
        "font": {"color": _INK, "size": 11},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": _INK},
    }
    config = {"displayModeBar": False, "doubleClick": False, "showTips": False}
    return {"data": traces, "layout": layout | more, "config": config}


def titled(text: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": text, "standoff": 6}, **more}


def encoded(grid: Any) -> dict[str, str]:
    """Plotly's binary form, which is small and can hold NaN."""
    data = base64.b64encode(np.asarray(grid, "<f4").tobytes()).decode()
    return {"dtype": "f4", "bdata": data, "shape": ", ".join(map(str, grid.shape))}


def scatter(name: str, x: Iterable[Any], y: Iterable[Any], mode: str, **more: Any) -> Trace:
    return {"type": "scatter", "name": name, "x": list(x), "y": list(y), "mode": mode, **more}


def marker(colour: str, symbol: str, size: int, **more: Any) -> dict[str, Any]:
    return {"color": colour, "symbol": symbol, "size": size, **more}


def _tiles(diff: Diff, grid: Any, **more: Any) -> Trace:
    (top, _, left, _), (tall, wide) = diff.window, diff.block
    centres = {"x0": left + (wide - 1) / 2, "dx": wide, "y0": top + (tall - 1) / 2, "dy": tall}
    return {"type": "heatmap", "z": encoded(grid), **centres, **more}


def _errors(diff: Diff) -> Trace:
    assert diff.errors is not None
    extras = [diff.errors]
    hover = "row %{y:d}, column %{x:d}<br>normalized error %{customdata[0]:.3g}"
    if diff.values is not None and diff.expected is not None:
        extras += [diff.values, diff.expected]
        hover += "<br>%{customdata[1]:.7g}, expected %{customdata[2]:.7g}"
    decades = list(range(-_DECADES_BELOW, _DECADES_ABOVE + 1))
    ticks = [f"{10**d:g}× tolerance" if d else "tolerance" for d in decades]
    return _tiles(
        diff,
        np.log10(np.maximum(diff.errors / diff.allowed, 10.0**-_DECADES_BELOW)),
        customdata=encoded(np.stack(extras, -1)),
        hovertemplate=f"{hover}<extra></extra>",
        zmin=decades[0],
        zmax=decades[-1],
        colorscale=_ERROR_COLOURS,
        colorbar={"tickvals": decades, "ticktext": ticks, "thickness": 12, "outlinewidth": 0},
    )


def _marks(diff: Diff) -> Iterator[Trace]:
    """On each infinity, each NaN, and the worst element."""
    assert diff.specials is not None
    for code, name, colour, symbol in _SPECIALS:
        rows, columns = np.nonzero(is_special := diff.specials == code)
        solid = _tiles(diff, np.where(is_special, 1, np.nan), showscale=False, hoverinfo="skip")
        if len(rows) > 300:  # Too many for a mark each.
            yield solid | {"colorscale": [[0, colour], [1, colour]]}
            rows, columns = rows[:1], columns[:1]
        if len(rows):
            x, y = solid["x0"] + columns * solid["dx"], solid["y0"] + rows * solid["dy"]
            style = marker(colour, symbol, 7, line={"color": "white", "width": 0.5})
            yield scatter(name, x.tolist(), y.tolist(), "markers", marker=style)
    if (worst := next(iter(diff.worst), None)) and worst.error > diff.allowed:
        ring = marker("#009e73", "circle-open", 16, line={"width": 2})
        x, y = [worst.column], [worst.row]
        yield scatter("worst", x, y, "markers", marker=ring, hoverinfo="skip")


def _index_axis(title: str, first: int, last: int, few: int) -> dict[str, Any]:
    axis = titled(title, range=[first - 0.5, last - 0.5], showgrid=False, tickformat="d")
    return axis | {"dtick": 1} if abs(last - first) < few else axis


def heatmap(diff: Diff) -> Figure:
    (top, bottom, left, right), (tall, wide) = diff.window, diff.block
    blocks = f"; each point is the worst of {tall} × {wide}" if tall * wide > 1 else ""
    title = f"Error of {diff.output}, against {diff.against}{blocks}"
    axes = _index_axis("column", left, right, 12), _index_axis("row", bottom, top, 8)
    return styled(title, [_errors(diff), *_marks(diff)], *axes, legend=LEGEND_ABOVE)


def histogram(diff: Diff) -> Figure:
    bars = {"type": "bar", "x": [*(f"≤{edge:g}" for edge in ULP_EDGES), "more"]}
    traces = [
        bars | {"y": diff.ulps, "name": "candidate", "marker": {"color": _SERIES[1]}},
        bars | {"y": diff.reference_ulps, "name": "reference", "marker": {"color": _SERIES[0]}},
    ]
    axes = titled("ULPs", type="category"), titled("elements", type="log", dtick=1)
    return styled("Error in ULPs", traces, *axes, height=230, legend=LEGEND_ABOVE)


def _failing(report: BenchData) -> str:
    return "" if report.check.passed else ", for a kernel that FAILED its check"


def speedups(report: BenchData) -> Figure:
    timed = [each for each in report.cells if each.candidate]
    points: dict[str, list[tuple[str, float, float, float]]] = {}
    left_out = ""
    for label, measurement in zip(labels([each.case for each in timed]), timed):
        assert measurement.candidate
        for peer in measurement.peers:
            if (ratio := replace(measurement, peers=(peer,), fault="").speedup) is None:
                left_out = "; noisy timings are left out"
                continue
            low, high = measurement.candidate.speedup_range(peer)
            name, below, above = escape(label).replace(" ", "<br>"), ratio - low, high - ratio
            points.setdefault(peer.name, []).append((name, ratio, max(below, 0), max(above, 0)))
    traces = []
    for (name, found), style in zip(points.items(), zip(_SERIES, _SYMBOLS)):
        x, y, minus, plus = map(list, zip(*found))
        spread = {"type": "data", "array": plus, "arrayminus": minus, "thickness": 1}
        traces.append(scatter(name, x, y, "markers", error_y=spread, marker=marker(*style, 8)))
    even = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 1, "y1": 1}
    return styled(
        f"Speed-up over each peer{_failing(report)}{left_out}",
        traces,
        {"type": "category"},
        titled("speed-up", type="log", ticksuffix="×", dtick="D2", minorloglabels="complete"),
        shapes=[even | {"line": {"color": _INK, "dash": "dash", "width": 1}}],
        scattermode="group",
    )


def roofline(report: BenchData) -> Figure:
    """By size, since a layer's arithmetic intensity hardly changes but its use of caches does."""
    bounded = sorted((each for each in report.cells if each.bound), key=lambda each: each.bytes)
    sizes, cases = [each.bytes for each in bounded], [escape(str(each.case)) for each in bounded]
    peak = [each.bytes / (each.bound or math.inf) / 1e9 for each in bounded]
    name = "published peak" if report.is_fake else "measured peak"
    traces = [scatter(name, sizes, peak, "lines+markers", text=cases, line={"color": _INK})]
    if not report.is_fake:
        achieved = [m.roofline_share and m.roofline_share * y for m, y in zip(bounded, peak)]
        style = marker(_SERIES[0], "circle", 9)
        traces.append(scatter("candidate", sizes, achieved, "markers", text=cases, marker=style))
    x = titled("bytes moved per call", type="log", exponentformat="SI", dtick=1)
    y = titled("GB/s", rangemode="tozero")
    return styled("Roofline: achieved and peak throughput", traces, x, y, height=230)


def time_by_size(report: BenchData, dtype: str | None = None) -> Figure:
    """In one dtype, the first by default. A band marks where one overtakes another."""
    dtype = dtype or report.cells[0].case.dtype
    # The candidate goes last, so that each peer has the colour that it has in `speedups`.
    curves = dict(sorted(report.curves(dtype).items(), key=lambda c: c[0] == report.candidate))
    traces, bands, words = [], [], []
    for (name, curve), style in zip(curves.items(), cycle(zip(_SERIES, _SYMBOLS))):
        y = (timing.median for timing in curve.values())
        traces.append(scatter(escape(name), curve, y, "lines+markers", marker=marker(*style, 7)))
    for row, each in enumerate(c for c in report.crossovers() if c.dtype == dtype):
        band = {"type": "rect", "x0": each.below, "x1": each.above, "yref": "paper", "y0": 0}
        bands.append(band | {"y1": 1, "fillcolor": _GRID, "opacity": 0.5, "line": {"width": 0}})
        text = escape(f"{each.faster_above} overtakes {each.faster_below}")
        at = {"x": math.log10(each.below * each.above) / 2, "y": 1 - 0.08 * row, "yref": "paper"}
        words.append({"text": text, "showarrow": False, **at})
    sizes = sorted({size for curve in curves.values() for size in curve})
    times = [digit * 10.0**power for power in range(-7, 2) for digit in (1, 3)]
    axes = (
        titled("input per rank", type="log", tickvals=sizes, ticktext=[*map(size_in_words, sizes)]),
        titled("time per call", type="log", tickvals=times, ticktext=[*map(duration, times)]),
    )
    title = f"Time against size, in {dtype}, on {report.ran_on}{_failing(report)}"
    return styled(title, traces, *axes, shapes=bands, annotations=words, height=340)


def of_bench(report: BenchData) -> list[Figure]:
    if not any(each.candidate for each in report.cells):
        return []
    if report.check.world_size:
        return [time_by_size(report), speedups(report)]
    return [speedups(report), roofline(report)]


def of_diff(diff: Diff) -> list[Figure]:
    return [] if diff.problem else [heatmap(diff), histogram(diff)]


def _drawn(value: float) -> float | None:
    """On a logarithmic axis, which has no zero."""
    return (value or None) if math.isfinite(value) else _HUGE


def drift(report: ModelData) -> Figure:
    blocks = report.drift
    hover = {"text": [escape(each.block) for each in blocks]}

    def line(name: str, values: list[float], **style: Any) -> Trace:
        trace = scatter(name, range(len(blocks)), map(_drawn, values), "lines", line=style, **hover)
        return trace | {"hovertemplate": "%{text}<br>%{y:.2g}<extra></extra>"}

    traces = [
        line("rounding noise", [d.noise for d in blocks], color=_INK, dash="dash"),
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
        "z": encoded(grid.T),
        "customdata": encoded(10**grid.T),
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

    def points(name: str, passed: bool, colour: str, symbol: str) -> Trace:
        # A run with no error at all is drawn far below the tolerance.
        kl = {n: _drawn(s.kl) or limit / 1000 for n, s in steps.items() if s.passed == passed}
        return scatter(name, kl.values(), kl, "markers", marker=marker(colour, symbol, 9))

    labels, dashed = list(steps), {"color": _INK, "dash": "dash"}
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
