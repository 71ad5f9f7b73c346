"""Keeps the results in step with the choices. Every widget is a view of one session."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from traitlets import observe

from workbench.candidates import cells
from workbench.candidates.freezing import PRODUCTION, Candidate
from workbench.candidates.snapshot import Snapshot
from workbench.cases.recipe import dtype_name
from workbench.checking.api import check
from workbench.checking.diff import Diff, diff
from workbench.checking.report import CheckReport
from workbench.checking.request import Layer
from workbench.devices.declarations import FakeDevice
from workbench.errors import UsageError
from workbench.history import History
from workbench.timing.api import bench
from workbench.widgets.offers import Offers
from workbench.widgets.runner import Runner, Task
from workbench.widgets.state import ALL, State
from workbench.workers import pool

_CHECK, _DIFF, _LIST, ACTION, _GRID, _QUICK_TIMING, _TIMING = range(7)
_STOPS_THE_WORKER = ("crashed", "hung", "exited", "out_of_memory", "illegal_access")


class Session(State):
    """Set a choice and the results follow, in the background. `wait()` blocks until they have."""

    def __init__(
        self,
        op: Candidate,
        candidate: Candidate | None = None,
        *,
        example: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        target: str | FakeDevice | None = None,
        cluster: str | None = None,
        world_size: int | None = None,
        dtype: Any = ALL,
        history: str | os.PathLike[str] | None = None,
        **choices: Any,
    ) -> None:
        self._is_started = False
        if unknown := choices.keys() - {"values", "shape", "backward"}:
            raise TypeError(f"unknown option {unknown.pop()!r}")
        layer = Layer.of(op, example, kwargs, world_size)
        super().__init__(layer, target, **choices, cluster=cluster, dtype=dtype_name(dtype))
        self.history = History(history)
        self.wanted: set[str] = set()
        self.runner = Runner(self._on_start, self.fail)
        self.candidates = Offers(self._refreeze)
        self._has_compiled_peer: set[Any] = set()
        self._progress_shown = 0.0
        if self.layer.reference:
            self.candidate = self._register(self.layer.reference, "reference")
        else:
            self.candidate = self._register(PRODUCTION)
        for kernel in cells.kernels.values():
            self._on_cell(kernel)
        if candidate is not None:
            self.candidate = self._register(candidate)
        cells.watch(self._on_cell)

    def start(self) -> None:
        if not self._is_started:
            self._is_started = True
            self.refresh()

    def want(self, result: str) -> None:
        """A widget asks for "diff" or "timing", which are not worked out for nobody."""
        with self.runner.lock:
            self.wanted.add(result)
            if self.report is not None:
                self._follow_up()

    def add(self, candidate: Candidate, name: str | None = None) -> None:
        """Offer this candidate, and choose it."""
        name = self._register(candidate, name)
        if self.candidate == name:
            self.refresh()
        self.candidate = name

    def _register(self, candidate: Candidate, name: str | None = None) -> str:
        name = self.candidates.add(candidate, name)
        self.names = tuple(self.candidates)
        return name

    def _on_cell(self, kernel: cells.CellKernel) -> None:
        if kernel.op in (None, self.layer.name):
            self.add(kernel.snapshot)

    def wait(self, timeout: float | None = None) -> CheckReport | None:
        """The verdict, once all work is done. Raises what went wrong in the background."""
        self.runner.wait(timeout, self.cancel)
        if self.error:
            raise self.error
        return self.report

    def cancel(self) -> None:
        with self.runner.lock:
            self.runner.clear()
            self.activity = ""

    def close(self) -> None:
        self._is_started = False
        self.candidates.stop_watching()
        self.cancel()

    def fail(self, error: Exception) -> None:
        self.error = error

    @observe("candidate", "target", "cluster", "dtype", "values", "shape", "backward")
    def refresh(self, change: Any = None) -> None:
        if not self._is_started:
            return
        with self.runner.lock:
            self.runner.clear()
            if self.candidate not in self.candidates:
                self._register(self.candidate)
            self.report = self.case = self.diff = self.timing = self.error = None
            self.grid, self.activity = (), "checking"
            self.snapshot = self.candidates.freeze_and_watch(self.candidate)
            chosen = self.snapshot or self.candidates[self.candidate]
            self.runner.submit(
                Task(_CHECK, "checking", partial(self._check, chosen), self._on_report)
            )

    def _refreeze(self) -> None:
        with self.runner.lock:
            if (
                self._is_started
                and self.candidates.freeze_and_watch(self.candidate) != self.snapshot
            ):
                self.refresh()

    def _on_start(self, label: str) -> None:
        self.activity, self.progress = label, (0, 0)

    def show_progress(self, done: int, planned: int) -> None:
        if time.monotonic() - self._progress_shown > 0.15:
            self._progress_shown, self.progress = time.monotonic(), (done, planned)

    def _check(
        self, candidate: Candidate, stop: threading.Event, keep_going: bool = False
    ) -> CheckReport:
        return check(
            self.layer,
            candidate,
            **self.options,
            cases=self.cases,
            backward=self.backward,
            keep_going=keep_going,
            on_result=lambda report: self.show_progress(len(report.results), report.planned),
            cancel=stop,
            echo=False,
        )

    def _on_report(self, report: CheckReport) -> None:
        self.report, self.grid = report, tuple(report.results)
        nearest = report.nearest_its_limit()
        shown = report.failure.first if report.failure else nearest or next(iter(self.grid), None)
        self.case = shown and shown.case
        self._follow_up()
        if not self.layer.reference and "reference" not in self.candidates:
            self.runner.submit(Task(_LIST, "listing implementations", self._list, self._on_list))
        self._remember(report)

    def _remember(self, report: Any) -> None:
        if self.snapshot:
            self.last_run = self.history.add(self.snapshot, report)

    def ask_worker(self, function: str, request: Any, stop: threading.Event | None = None) -> Any:
        return pool.run(pool.Job(function, self.where(), request, cancel=stop))

    def _list(self, stop: threading.Event) -> tuple[str, ...]:
        function = "workbench.candidates.copies:implementations_of"
        return self.ask_worker(function, (self.layer.name,), stop)[self.layer.name]

    def _on_list(self, names: tuple[str, ...]) -> None:
        for name in names:
            if name not in self.candidates:
                self._register(Snapshot(name, implementation=True))

    def _follow_up(self) -> None:
        report, submit = self.report, self.runner.submit
        if report.status == "could_not_run" or (
            report.failure and report.failure.first.kind in _STOPS_THE_WORKER
        ):
            return
        if "diff" in self.wanted and self.diff is None:
            self._show_diff()
            if report.failure and len(self.grid) < report.planned:
                work = partial(self._check, self.snapshot, keep_going=True)
                submit(Task(_GRID, "running the other cases", work, self._on_grid))
        if "timing" in self.wanted and self.timing is None:
            # torch.compile takes many seconds the first time, so the other peers go ahead of it.
            is_fake = report.target.startswith("fake") or report.target == "meta"
            is_new = (self.target, self.dtype, self.shape) not in self._has_compiled_peer
            is_staged = not (is_fake or self.layer.world_size)
            if is_staged and (is_new or report.failure):
                submit(
                    Task(_QUICK_TIMING, "timing", partial(self._time, True), self._on_quick_timing)
                )
            if not (is_staged and report.failure):
                submit(Task(_TIMING, "timing", partial(self._time, False), self._on_timing))

    def _on_grid(self, report: CheckReport) -> None:
        if len(report.results) > len(self.grid):
            self.grid = tuple(report.results)

    @observe("case", "against")
    def _on_case(self, change: Any) -> None:
        with self.runner.lock, self.hold_trait_notifications():
            self.output = self.window = self.diff = None
        self._show_diff()

    @observe("output", "window")
    def _show_diff(self, change: Any = None) -> None:
        with self.runner.lock:
            if self.case is None or self.report is None or "diff" not in self.wanted:
                return
            if self.report.failure and self.report.failure.first.kind in _STOPS_THE_WORKER:
                return
            against = self.candidates.get(self.against, self.against or None)
            view = {"against": against, "output": self.output, "window": self.window}
            given = (self.layer, self.snapshot, self.case)

            def work(stop: threading.Event) -> Diff:
                if self.layer.world_size:
                    return Diff(given[2], "A collective has no diff; its report names the rank.")
                where: Any = self.where()
                return diff(*given, **view, target=where, backward=self.backward, cancel=stop)

            self.runner.submit(
                Task(_DIFF, "drawing the diff", work, partial(setattr, self, "diff"))
            )

    def _time(self, is_quick: bool, stop: threading.Event) -> Any:
        others = (
            ["eager"] if self.layer.reference else ["eager", "aten", "vllm", "liger", PRODUCTION]
        )
        return bench(
            self.layer,
            self.snapshot,
            **self.timed(),
            peers=others if is_quick else None,
            verdict=self.report,
            on_result=lambda report: self.show_progress(len(report.cells), report.planned),
            cancel=stop,
        )

    def _on_quick_timing(self, timing: Any) -> None:
        self.timing = timing

    def _on_timing(self, timing: Any) -> None:
        self._has_compiled_peer.add((self.target, self.dtype, self.shape))
        if self.timing is not None:
            timing.first_call = self.timing.first_call
        self.timing = timing
        if not timing.is_fake:
            self._remember(timing)

    def act(
        self, label: str, work: Callable[[threading.Event], Any], deliver: Callable[[Any], None]
    ) -> None:
        """Run a widget's own job, on the current candidate. An edit cancels it."""
        with self.runner.lock:
            self.error = None
            if self.snapshot is None:
                raise UsageError("there is no candidate that loads")
            self.runner.submit(Task(ACTION, label, work, deliver))
