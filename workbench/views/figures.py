"""Plotly figures, as plain JSON. They have no background, so they suit any theme."""

import base64
import math
from dataclasses import replace
from html import escape
from itertools import cycle
from typing import Any

import numpy as np

from workbench.core.reports.bench import BenchData
from workbench.core.reports.diff import ULP_EDGES, Diff
from workbench.views.bench_summary import duration, labels, size_in_words

Figure = dict[str, Any]
# Okabe and Ito's colours, which colour-blind readers tell apart.
_SERIES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "x")
INK, _RULE = "#858585", "rgba(133,133,133,0.25)"
_DECADES_BELOW, _DECADES_ABOVE = 2, 3
_LIMIT = _DECADES_BELOW / (_DECADES_BELOW + _DECADES_ABOVE)
_ERROR_COLOURS = [[0, "#eef5fb"], [_LIMIT, "#6aaed6"], [_LIMIT, "#f5a623"], [1, "#8c2d04"]]


def styled(
    title: str, traces: list[Any], x: dict[str, Any], y: dict[str, Any], **more: Any
) -> Figure:
    axis = {"gridcolor": _RULE, "linecolor": _RULE, "zeroline": False, "automargin": True}
    layout = {
        "title": {"text": escape(title, False), "x": 0, "xref": "paper", "font": {"size": 13}},
        "xaxis": axis | x,
        "yaxis": axis | y,
        "height": 280,
        "margin": {"l": 50, "r": 10, "t": 36, "b": 40},
        "font": {"color": INK, "size": 11},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": INK},
    }
    config = {"displayModeBar": False, "doubleClick": False, "showTips": False}
    return {"data": traces, "layout": layout | more, "config": config}


def titled(text: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": text, "standoff": 6}, **more}


def packed(grid: Any) -> dict[str, str]:
    """Plotly's binary form, which is small and can hold NaN."""
    data = base64.b64encode(np.asarray(grid, "<f4").tobytes()).decode()
    return {"dtype": "f4", "bdata": data, "shape": ", ".join(map(str, grid.shape))}


def heatmap(diff: Diff) -> Figure:
    assert diff.errors is not None and diff.specials is not None
    (top, bottom, left, right), (tall, wide) = diff.window, diff.block
    place = {"type": "heatmap", "x0": left + (wide - 1) / 2, "dx": wide}
    place |= {"y0": top + (tall - 1) / 2, "dy": tall}
    extras, hover = (
        [diff.errors],
        "row %{y:d}, column %{x:d}<br>normalized error %{customdata[0]:.3g}",
    )
    if diff.values is not None and diff.expected is not None:
        extras += [diff.values, diff.expected]
        hover += "<br>%{customdata[1]:.7g}, against %{customdata[2]:.7g}"
    decades = range(-_DECADES_BELOW, _DECADES_ABOVE + 1)
    errors = place | {
        "z": packed(np.log10(np.maximum(diff.errors / diff.allowed, 10.0**-_DECADES_BELOW))),
        "customdata": packed(np.stack(extras, -1)),
        "hovertemplate": f"{hover}<extra></extra>",
        "zmin": decades[0],
        "zmax": decades[-1],
        "colorscale": _ERROR_COLOURS,
        "colorbar": {
            "tickvals": list(decades),
            "ticktext": [f"{10**d:g}× limit" if d else "the limit" for d in decades],
            "thickness": 12,
            "outlinewidth": 0,
        },
    }
    traces = [errors]
    for code, name, colour, symbol in (
        (1, "infinity", "#000000", "square"),
        (2, "NaN", "#e0007a", "x"),
    ):
        rows, columns = np.nonzero(diff.specials == code)
        marker = {
            "color": colour,
            "symbol": symbol,
            "size": 7,
            "line": {"color": "white", "width": 0.5},
        }
        if not len(rows):
            continue
        if len(rows) > 300:  # Too many for a mark each.
            solid = {
                "colorscale": [[0, colour], [1, colour]],
                "showscale": False,
                "hoverinfo": "skip",
            }
            traces.append(place | solid | {"z": packed(np.where(diff.specials == code, 1, np.nan))})
            rows, columns = rows[:1], columns[:1]
        x, y = (place["x0"] + columns * wide).tolist(), (place["y0"] + rows * tall).tolist()  # type: ignore[operator]
        traces.append(
            {"type": "scatter", "mode": "markers", "x": x, "y": y, "name": name, "marker": marker}
        )
    if (worst := next(iter(diff.worst), None)) and worst.error > diff.allowed:
        ring = {"symbol": "circle-open", "size": 16, "color": "#009e73", "line": {"width": 2}}
        traces.append(
            {
                "type": "scatter",
                "x": [worst.column],
                "y": [worst.row],
                "name": "worst",
                "marker": ring,
                "mode": "markers",
                "hoverinfo": "skip",
            }
        )
    blocks = f"; a cell is the worst of {tall} × {wide}" if tall * wide > 1 else ""
    whole = {"showgrid": False, "tickformat": "d"}
    return styled(
        f"Error of {diff.output}, against {diff.against}{blocks}",
        traces,
        titled(
            "column",
            range=[left - 0.5, right - 0.5],
            **whole,
            **({"dtick": 1} if right - left < 12 else {}),
        ),
        titled(
            "row",
            range=[bottom - 0.5, top - 0.5],
            **whole,
            **({"dtick": 1} if bottom - top < 8 else {}),
        ),
        showlegend=True,
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
    )


def histogram(diff: Diff) -> Figure:
    bins = [*(f"≤{edge:g}" for edge in ULP_EDGES), "more"]
    series = (
        ("candidate", diff.ulps, _SERIES[1]),
        ("the reference's own", diff.reference_ulps, _SERIES[0]),
    )
    return styled(
        "Error in ulps",
        [
            {"type": "bar", "x": bins, "y": y, "name": n, "marker": {"color": c}}
            for n, y, c in series
        ],
        titled("ulps", type="category"),
        titled("elements", type="log", dtick=1),
        height=230,
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
    )


def speedups(report: BenchData) -> Figure:
    cells = [cell for cell in report.cells if cell.candidate]
    names = [escape(label).replace(" ", "<br>") for label in labels([cell.case for cell in cells])]
    points: dict[str, list[tuple[str, float, float, float]]] = {}
    left_out = ""
    for name, cell in zip(names, cells):
        assert cell.candidate
        for peer in cell.peers:
            if (ratio := replace(cell, peers=(peer,), fault="").speedup) is None:
                left_out = "; what is too noisy to call is left out"
                continue
            low, high = cell.candidate.speedup_range(peer)
            points.setdefault(peer.name, []).append(
                (name, ratio, max(ratio - low, 0), max(high - ratio, 0))
            )
    traces = []
    for (name, found), colour, symbol in zip(points.items(), _SERIES, _SYMBOLS):
        x, y, below, above = map(list, zip(*found))
        spread = {"type": "data", "array": above, "arrayminus": below, "thickness": 1}
        marker = {"color": colour, "symbol": symbol, "size": 8}
        traces.append(
            {
                "type": "scatter",
                "mode": "markers",
                "x": x,
                "y": y,
                "name": name,
                "error_y": spread,
                "marker": marker,
            }
        )
    failing = "" if report.check.passed else ", of a kernel that FAILS"
    even = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 1, "y1": 1}
    return styled(
        f"Speed-up over each peer{failing}{left_out}",
        traces,
        {"type": "category"},
        titled("times as fast", type="log", ticksuffix="×", dtick="D2", minorloglabels="complete"),
        shapes=[even | {"line": {"color": INK, "dash": "dash", "width": 1}}],
        scattermode="group",
        showlegend=True,
    )


def roofline(report: BenchData) -> Figure:
    """By size, since a layer's ratio of arithmetic to bytes hardly moves and its caches do."""
    cells = sorted((cell for cell in report.cells if cell.bound), key=lambda cell: cell.bytes)
    common = {"type": "scatter", "x": [cell.bytes for cell in cells]}
    common["text"] = [escape(str(cell.case)) for cell in cells]
    name = "published limit" if report.is_fake else "measured limit"
    limit = [cell.bytes / (cell.bound or math.inf) / 1e9 for cell in cells]
    traces = [common | {"y": limit, "name": name, "mode": "lines+markers", "line": {"color": INK}}]
    if not report.is_fake:
        achieved = [
            cell.roofline_share and cell.roofline_share * y for cell, y in zip(cells, limit)
        ]
        marker = {"color": _SERIES[0], "size": 9}
        traces.append(
            common | {"y": achieved, "name": "candidate", "mode": "markers", "marker": marker}
        )
    return styled(
        "Roofline: the lower of this device's bandwidth and compute",
        traces,
        titled("bytes moved by a call", type="log", exponentformat="SI", dtick=1),
        titled("GB/s", rangemode="tozero"),
        height=230,
        showlegend=True,
    )


def time_by_size(report: BenchData, dtype: str | None = None) -> Figure:
    """In one dtype, the first by default. A band marks where one overtakes another."""
    dtype = dtype or report.cells[0].case.dtype
    # The candidate goes last, so that each peer has the colour that it has in `speedups`.
    curves = dict(sorted(report.curves(dtype).items(), key=lambda c: c[0] == report.candidate))
    traces = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": escape(name),
            "x": list(curve),
            "y": [timing.median for timing in curve.values()],
            "marker": {"color": colour, "symbol": symbol, "size": 7},
        }
        for (name, curve), colour, symbol in zip(curves.items(), cycle(_SERIES), cycle(_SYMBOLS))
    ]
    bands, words = [], []
    for place, each in enumerate(c for c in report.crossovers() if c.dtype == dtype):
        band = {"type": "rect", "x0": each.below, "x1": each.above, "yref": "paper", "y0": 0}
        bands.append(band | {"y1": 1, "fillcolor": _RULE, "opacity": 0.5, "line": {"width": 0}})
        words.append(
            {
                "text": escape(f"{each.faster_above} overtakes {each.faster_below}"),
                "x": math.log10(each.below * each.above) / 2,
                "yref": "paper",
                "y": 1 - 0.08 * place,
                "showarrow": False,
            }
        )
    sizes = sorted({size for curve in curves.values() for size in curve})
    ticks = {"tickvals": sizes, "ticktext": list(map(size_in_words, sizes))}
    times = [digit * 10.0**power for power in range(-7, 2) for digit in (1, 3)]
    failing = "" if report.check.passed else ", of a kernel that FAILS"
    return styled(
        f"Time against size, in {dtype}, on {report.ran_on}{failing}",
        traces,
        titled("each rank's input", type="log", **ticks),
        titled("time for a call", type="log", tickvals=times, ticktext=[*map(duration, times)]),
        shapes=bands,
        annotations=words,
        showlegend=True,
        height=340,
    )


def of_bench(report: BenchData) -> list[Figure]:
    if not any(cell.candidate for cell in report.cells):
        return []
    if report.check.world_size:
        return [time_by_size(report), speedups(report)]
    return [speedups(report), roofline(report)]


def of_diff(diff: Diff) -> list[Figure]:
    return [] if diff.problem else [heatmap(diff), histogram(diff)]
