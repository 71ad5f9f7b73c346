"""Earlier runs: what each edit changed, and a way back to any version."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from ipywidgets import HTML

from workbench.api.history import Run
from workbench.core.errors import UsageError
from workbench.views import html
from workbench.views.check_summary import status_label
from workbench.widgets.drawings import ListBox
from workbench.widgets.parts import Panel, row

_PAGE = 30


def _banner(run: Run, title: str) -> str:
    return html.banner(run.status, f"{title} {run.id}: {run.summary}", is_partial=run.is_partial)


class HistoryPanel(Panel):
    _limit = _PAGE

    def build(self) -> Sequence[Any]:
        self.runs, self.body = ListBox(), HTML()
        self.runs.observe(self.guarded(self._draw_run), "value")
        self.session.observe(self.guarded(self._draw_list), "last_run")
        if self.session.history.path.exists():
            self._draw_list()
        restore = self.button("Use this version", lambda: self.restore(self.runs.value))
        return [self.runs, row(restore, self.button("Show older runs", self._more)), self.body]

    def restore(self, run: int | None) -> None:
        """Choose that run's candidate. No file or cell is changed."""
        if run is None:
            raise UsageError("choose a run in the list first")
        snapshot = self.session.history.snapshot(run)
        self.session.add(snapshot, f"{snapshot.name} (run {run})")

    def _more(self) -> None:
        self._limit *= 4
        self._draw_list()

    def _draw_list(self) -> None:
        """Only the user moves the selection, since "Use this version" acts on it."""
        history, chosen = self.session.history, self.runs.value
        runs = history.runs(self.session.layer.name, self._limit)
        if chosen is not None and all(run.id != chosen for run in runs):
            runs.append(history.run(chosen))
        self.runs.options = [
            (
                f"{run.id} · {datetime.fromisoformat(run.time).astimezone():%b %d %H:%M} · "
                f"{run.kind} · {status_label(run.status, run.is_partial)} · {run.summary}",
                run.id,
            )
            for run in runs
        ]
        if chosen is None:
            self._draw_run()

    def _draw_run(self) -> None:
        """The chosen run; until there is one, the newest."""
        with self.session.lock:
            if self.runs.options:
                self._describe(self.runs.value or self.runs.options[0][1])

    def _describe(self, number: int) -> None:
        history = self.session.history
        run = history.run(number)
        versions = ", ".join(f"{name} {each}" for name, each in json.loads(run.versions).items())
        parts = [_banner(run, "Run"), html.remarks([versions])]
        try:
            if before := history.before(run.id):
                parts.append(_banner(before, "Before the edit, run"))
                parts.append(html.code(history.changes(before.id, run.id)))
            parts.append(html.folded("source", html.code(history.snapshot(run.id).source or "")))
        except UsageError as reason:
            parts.append(html.remarks([str(reason)]))
        self.body.value = html.panel(*parts, html.folded("report", html.code(run.report)))
