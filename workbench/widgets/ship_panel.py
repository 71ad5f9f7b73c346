"""Promotes the candidate to production, and saves a report to share."""

import itertools
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ipywidgets import HTML

from workbench.api.promote import Promotion, plan_promotion
from workbench.core.errors import UsageError
from workbench.views import html
from workbench.widgets.parts import Panel, row


class ShipPanel(Panel):
    promotion: Promotion | None = None

    def build(self) -> Sequence[Any]:
        self.body, self.saved = HTML(), HTML()
        self.writer = self.button("Write these files", self.write)
        self.on("edits", lambda: self._draw(None))
        share = self.button("Save the report as HTML", self._save_as_shown)
        buttons = row(self.button("Promote…", self.preview), self.writer, share, self.saved)
        return [buttons, self.body]

    def preview(self, into: str | None = None) -> None:
        """Run the exhaustive check, and show what a promotion would write."""

        def work(op: Any, kernel: Any, stop: threading.Event) -> Promotion:
            where, count = self.session.where(), self.session.count_cases
            return plan_promotion(op, kernel, into=into, target=where, on_result=count, cancel=stop)

        self.session.act("checking exhaustively", work, self._draw)

    def write(self) -> None:
        with self.session.lock:
            self.session.catch_up()
            if self.promotion is None:
                raise UsageError("there is nothing to write; preview the promotion first")
            self.promotion.write()
            self._draw(self.promotion)
            self.session.catch_up()

    def save_html(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Wait for the verdict, and save one offline page: at `path`, or under a new name."""
        session = self.session
        with session.lock:
            session.wait_until(lambda: session.report is not None)
            return self._save_as_shown(path)

    def _save_as_shown(self, path: str | os.PathLike[str] | None = None) -> Path:
        from workbench.views.page import save_html

        session = self.session
        with session.lock:
            session.catch_up()
            shown, snapshot = (session.report, session.diff, session.timing), session.snapshot
            is_unfinished = session.is_timing_unfinished
        if shown[0] is None:
            raise UsageError("there is no verdict to save yet")
        names = (Path(f"{session.layer.name}_report_{n}.html") for n in itertools.count(1))
        path = path or next(name for name in names if not name.exists())
        source = snapshot and snapshot.source
        saved = save_html(path, *shown, source=source, is_timing_unfinished=is_unfinished)
        words = f"Saved {saved}" + ", before the timing had finished" * is_unfinished
        self.saved.value = html.note(words)
        return saved

    def _draw(self, promotion: Promotion | None) -> None:
        self.promotion, self.saved.value = promotion, ""
        is_ready = promotion is not None and promotion.is_ready
        self.writer.disabled = not is_ready
        parts = [] if promotion is None else [str(promotion), promotion.diff * is_ready]
        self.body.value = html.panel(*map(html.code, parts))
