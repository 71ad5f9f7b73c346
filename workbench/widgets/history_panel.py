"""Earlier runs: what each edit changed, and any version back."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from ipywidgets import HTML, Select

from workbench.errors import UsageError
from workbench.views import html
from workbench.views.check_summary import STATUS_WORDS
from workbench.widgets.parts import Panel, row

_PAGE = 30


class HistoryPanel(Panel):
    _limit = _PAGE

    def build(self) -> Sequence[Any]:
        self.runs, self.body = Select(rows=8, layout={"width": "98%"}), HTML()
        self.runs.observe(self.guarded(self._draw_run), "value")
        self.session.observe(self.guarded(self._draw_list), "last_run")
        if self.session.history.path.exists():
            self._draw_list()
        restore = self.button("Use this version", lambda: self.restore(self.runs.value))
        return [self.runs, row(restore, self.button("Show older runs", self._more)), self.body]

    def restore(self, run: int | None) -> None:
        """Choose that run's candidate. No file or cell is changed."""
        if run is None:
            raise UsageError("choose a run first")
        snapshot = self.session.history.snapshot(run)
        self.session.add(snapshot, f"{snapshot.name} (run {run})")

    def _more(self) -> None:
        self._limit *= 4
        self._draw_list()

    def _draw_list(self) -> None:
        runs = self.session.history.runs(self.session.layer.name, self._limit)
        self.runs.options = [
            (
                f"{run.id} · {datetime.fromisoformat(run.time).astimezone():%b %d %H:%M} · "
                f"{run.kind} · {STATUS_WORDS[run.status]} · {run.summary}",
                run.id,
            )
            for run in runs
        ]
        self.runs.index = 0 if runs else None

    def _draw_run(self) -> None:
        if self.runs.value is None:
            return
        history = self.session.history
        run = history.run(self.runs.value)
        versions = ", ".join(f"{name} {each}" for name, each in json.loads(run.versions).items())
        parts = [html.banner(run.status, f"Run {run.id}: {run.summary}"), html.remarks([versions])]
        try:
            if before := history.before(run.id):
                parts.append(
                    html.banner(
                        before.status, f"Before the edit, run {before.id}: {before.summary}"
                    )
                )
                parts.append(html.code(history.changes(before.id, run.id)))
            parts.append(
                html.folded("its source", html.code(history.snapshot(run.id).source or ""))
            )
        except UsageError as reason:
            parts.append(html.remarks([str(reason)]))
        self.body.value = html.panel(*parts, html.folded("its report", html.code(run.report)))
