"""Every case at a glance, and where one of them is wrong."""

import math
from collections.abc import Sequence
from typing import Any

from ipywidgets import HTML, Dropdown

from workbench.core.case import Case
from workbench.views import figures, html
from workbench.widgets.drawings import Grid, Plot, plotly_loader, show_figures
from workbench.widgets.parts import Panel, labelled, row, show_if

_NEAR_ROWS, _NEAR_COLUMNS = 4, 12


class DiffPanel(Panel):
    def build(self) -> Sequence[Any]:
        self.grid, self.heatmap, self.histogram = Grid(), Plot(self._on_drag), Plot()
        self.worst, self.caption = HTML(), HTML()
        self.outputs = labelled(Dropdown, "Output", 220)
        self.histogram.layout = {"flex": "1 1 380px", "min_width": "0"}
        self.grid.observe(self.guarded(self._on_click), "selected")
        self.outputs.observe(self.guarded(self._on_output), "value")
        self.on("grid", self._draw_grid)
        self.on("grid case", self._draw_selection)
        self.on("diff", self._draw_diff)
        self.session.want("diff")
        others = lambda: [("the fp64 reference", ""), *self.session.names]  # noqa: E731
        controls = row(
            self.bound(labelled(Dropdown, "Against", 200), "against", others),
            self.outputs,
            self.button("Zoom to the worst element", self.zoom_to_worst),
            self.button("Zoom out", self.zoom_out),
            self.caption,
        )
        below = row(self.histogram, self.worst, align_items="flex-start")
        return [self.grid, controls, self.heatmap, below, plotly_loader()]

    def select(self, case: str | Case) -> None:
        self.session.case = Case.parse(case)

    def zoom(self, rows: tuple[int, int], columns: tuple[int, int]) -> None:
        """Each pair is a start and an end."""
        self.session.window = (*rows, *columns)

    def zoom_out(self) -> None:
        self.session.window = None

    def zoom_to_worst(self) -> None:
        if self.session.diff and self.session.diff.worst:
            row, column = self.session.diff.worst[0].row, self.session.diff.worst[0].column
            rows = row - _NEAR_ROWS, row + _NEAR_ROWS + 1
            self.zoom(rows, (column - _NEAR_COLUMNS, column + _NEAR_COLUMNS + 1))

    def _on_drag(self, rows: list[float], columns: list[float]) -> None:
        spans = ((math.floor(min(e) + 0.5), math.ceil(max(e) + 0.5)) for e in (rows, columns))
        self.zoom(*spans)

    def _on_click(self) -> None:
        if self.grid.selected in range(len(self.session.grid)):
            self.session.case = self.session.grid[self.grid.selected].case

    def _on_output(self) -> None:
        diff = self.session.diff
        if diff and self.outputs.value not in (None, diff.output):
            with self.session.hold_trait_notifications():
                self.session.output, self.session.window = self.outputs.value, None

    def _draw_grid(self) -> None:
        squares = [
            {
                "group": r.case.dtype,
                "status": r.status,
                "title": f"{r.case}\n{r.detail[:160]}".strip(),
                "index": at,
            }
            for at, r in enumerate(self.session.grid)
        ]
        self.grid.cases = sorted(squares, key=lambda square: square["group"], reverse=True)

    def _draw_selection(self) -> None:
        cases, case = [result.case for result in self.session.grid], self.session.case
        self.grid.selected = cases.index(case) if case in cases else -1
        self.caption.value = html.note(str(case or ""))

    def _draw_diff(self) -> None:
        diff = self.session.diff
        self.worst.value = html.diff_html(diff) if diff else ""
        plots = figures.of_diff(diff) if diff else []
        show_figures((self.heatmap, self.histogram), plots)
        show_if(plots, self.histogram)
        show_if(diff and len(diff.outputs) > 1, self.outputs)
        if diff and not diff.problem:
            self.outputs.options = [diff.output, *(n for n in diff.outputs if n != diff.output)]
            self.outputs.value = diff.output
