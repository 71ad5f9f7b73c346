"""How fast the candidate is, and its best configs."""

import ast
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ipywidgets import HTML, BoundedIntText, Text

from workbench.api.tune import TuneReport, tune
from workbench.core.errors import UsageError
from workbench.views import figures, html
from workbench.widgets.drawings import Plot, plotly_loader, show_figures
from workbench.widgets.parts import Panel, labelled, row

_SPACE = "block=[512, 1024], warps=[4, 8]"


class TimePanel(Panel):
    def build(self) -> Sequence[Any]:
        self.table, self.details, self.plots = HTML(), HTML(), (Plot(), Plot())
        self.on("timing is_timing_unfinished", self._draw)
        self.session.want("timing")
        return [self.plots[0], self.table, self.plots[1], self.details, plotly_loader()]

    def _draw(self) -> None:
        timing = self.session.timing
        show_figures(self.plots, [] if timing is None else figures.of_bench(timing))
        if timing is None:
            self.table.value = self.details.value = ""
        else:
            self.table.value = html.bench_html(timing, self.session.is_timing_unfinished)
            self.details.value = html.profile_html(timing) + html.resources_html(timing.check)


def _parse_space(text: str) -> dict[str, Any]:
    try:
        call = ast.parse(f"space({text})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            return {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
    except (SyntaxError, ValueError):
        pass
    raise UsageError(f"write the values to try as {_SPACE}")


class TunePanel(Panel):
    report: TuneReport | None = None

    def build(self) -> Sequence[Any]:
        self.space = labelled(Text, "Keyword arguments", 460, placeholder=_SPACE)
        self.budget = labelled(BoundedIntText, "Budget (s)", 130, value=60, min=1, max=86_400)
        self.body, self.saver = HTML(), self.button("Save the best configs", self.save)
        self.on("edits", lambda: self._draw(None))
        return [row(self.space, self.budget, self.button("Tune", self.tune), self.saver), self.body]

    def tune(self, space: Mapping[str, Any] | None = None) -> None:
        session, budget = self.session, self.budget.value
        chosen = space or _parse_space(self.space.value)

        def count(report: TuneReport) -> None:
            session.show_progress(len(report.valid_configs) + len(report.dropped), report.planned)

        def work(op: Any, kernel: Any, stop: threading.Event) -> TuneReport:
            options = session.timed() | session.options
            return tune(op, kernel, chosen, budget=budget, **options, on_result=count, cancel=stop)

        session.act("tuning", work, self._draw)

    def save(self, into: str | None = None) -> None:
        self.session.catch_up()
        if self.report is None:
            raise UsageError("there are no configs to save; tune first")
        self.report.save(into)
        self._draw(self.report)

    def _draw(self, report: TuneReport | None) -> None:
        self.report, self.saver.disabled = report, not report
        self.body.value = "" if report is None else html.panel(html.code(str(report)))
