"""What is being worked on, and the current results. Every widget is a view of one of these."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from traitlets import Any as Anything
from traitlets import Bool, HasTraits, Tuple, Unicode, observe

from workbench.candidates import cells
from workbench.candidates.freezing import PRODUCTION, Candidate, freeze, name_of
from workbench.candidates.snapshot import Snapshot
from workbench.cases.recipe import Case, dtype_name
from workbench.checking.api import check
from workbench.checking.diff import diff
from workbench.checking.report import CheckReport
from workbench.checking.request import Layer
from workbench.devices import targets
from workbench.devices.declarations import FakeDevice
from workbench.errors import CouldNotRun, UsageError
from workbench.history import History
from workbench.timing.api import bench
from workbench.widgets.runner import Runner, Task
from workbench.widgets.watching import Watcher
from workbench.workers import pool, targeting

ALL, AUTO = "all", "default"
_CHECK, _DIFF, _LIST, ACTION, _GRID, _QUICK_TIMING, _TIMING = range(7)
_STOPS_THE_WORKER = ("crashed", "hung", "exited", "out_of_memory", "illegal_access")
_MOST_TIMED_ELEMENTS = 5_000_000  # Unless a shape is asked for: an edit should be timed in seconds.


class Session(HasTraits):
    """Set a choice and the results follow, in the background. `wait()` blocks until they have."""

    # The choices.
    candidate = Unicode()
    target = Unicode(AUTO)
    dtype = Unicode(ALL)
    values = Unicode(ALL)
    shape = Unicode()  # As "rows=4 width=1000".
    backward = Bool(False)
    case = Anything()  # The one in the diff,
    against = Unicode()  # the candidate that it is compared with,
    output = Anything()  # and the part of it that is shown.
    window = Anything()
    # The results. Each is None from the moment that it no longer describes the choices.
    report = Anything()
    grid = Tuple()
    diff = Anything()
    timing = Anything()
    error = Anything()
    # The state.
    snapshot = Anything()
    names = Tuple()
    activity = Unicode()
    progress = Tuple((0, 0))
    last_run = Anything()

    def __init__(
        self,
        op: Candidate,
        candidate: Candidate | None = None,
        *,
        example: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        target: str | FakeDevice | None = None,
        dtype: Any = ALL,
        history: str | os.PathLike[str] | None = None,
        **choices: Any,
    ) -> None:
        self._is_started = False
        if unknown := choices.keys() - {"values", "shape", "backward"}:
            raise TypeError(f"unknown option {unknown.pop()!r}")
        super().__init__(**choices, dtype=dtype_name(dtype))
        self.layer, self.history = Layer.of(op, example, kwargs), History(history)
        self.wanted: set[str] = set()
        self.runner = Runner(self._on_start, self.fail)
        self._watcher = Watcher(self._refreeze)
        self._device = target if isinstance(target, FakeDevice) else None
        self._has_compiled_peer: set[Any] = set()
        self._progress_shown = 0.0
        if where := targets.parse(target):
            self.target = where.name if self._device else str(target or where.name).strip().lower()
        self.candidates: dict[str, Candidate] = {}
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
        if isinstance(candidate, str | os.PathLike):
            name, candidate = name or str(candidate), str(candidate)
            if ":" in candidate:  # The notebook may change its folder later.
                candidate = os.path.abspath(os.path.expanduser(candidate))
        else:
            name, candidate = name or name_of(candidate), freeze(candidate)
        self.candidates[name] = candidate
        self.names = tuple(self.candidates)
        return name

    def _on_cell(self, kernel: cells.CellKernel) -> None:
        if kernel.op in (None, self.layer.name):
            self.add(kernel.snapshot)

    @property
    def options(self) -> dict[str, Any]:
        """The target and dtypes, as the calls take them."""
        is_own = self._device and self.target == f"fake:{self._device.name}"
        target = self._device if is_own else None if self.target == AUTO else self.target
        return {"target": target, "dtypes": None if self.dtype == ALL else self.dtype}

    @property
    def cases(self) -> list[Case] | None:
        """None for the full check."""
        if self.values == ALL and not self.shape.strip():
            return None
        case = Case.parse(self.shape)
        return [case if self.values == ALL else case.changed(values=self.values)]

    def wait(self, timeout: float | None = None) -> CheckReport | None:
        """The verdict, once all work is done. Raises what went wrong in the background."""
        try:
            if not self.runner.wait(timeout):
                raise TimeoutError(f"still {self.activity} after {timeout} s")
        except KeyboardInterrupt:
            self.cancel()
            raise
        if self.error:
            raise self.error
        return self.report

    def cancel(self) -> None:
        with self.runner.lock:
            self.runner.clear()
            self.activity = ""

    def close(self) -> None:
        self._is_started = False
        self._watcher.watch(())
        self.cancel()

    def fail(self, error: Exception) -> None:
        self.error = error

    @observe("candidate", "target", "dtype", "values", "shape", "backward")
    def refresh(self, change: Any = None) -> None:
        if not self._is_started:
            return
        with self.runner.lock:
            self.runner.clear()
            if self.candidate not in self.candidates:
                self._register(self.candidate)
            self.report = self.case = self.diff = self.timing = self.error = None
            self.grid, self.activity, self.snapshot = (), "checking", self._freeze()
            chosen = self.snapshot or self.candidates[self.candidate]
            self.runner.submit(
                Task(_CHECK, "checking", partial(self._check, chosen), self._on_report)
            )

    def _freeze(self) -> Snapshot | None:
        candidate = self.candidates[self.candidate]
        file = candidate.rpartition(":")[0] if isinstance(candidate, str) else ""
        try:
            snapshot = freeze(candidate)
        except CouldNotRun:  # The check will say why.
            snapshot = None
        self._watcher.watch([file, *(snapshot.files if snapshot else ())] if file else ())
        return snapshot

    def _refreeze(self) -> None:
        with self.runner.lock:
            if self._is_started and self._freeze() != self.snapshot:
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
        measured = [result for result in report.results if result.allowed]
        nearest = max(measured, key=lambda r: (r.error or 0) / (r.allowed or 1), default=None)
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
        where = targeting.resolve(self.options["target"])
        return pool.run(pool.Job(function, where, request, cancel=stop))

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
            if not is_fake and (is_new or report.failure):
                submit(
                    Task(_QUICK_TIMING, "timing", partial(self._time, True), self._on_quick_timing)
                )
            if is_fake or not report.failure:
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
            work = partial(
                diff, *given, **view, target=self.options["target"], backward=self.backward
            )
            deliver = partial(setattr, self, "diff")
            self.runner.submit(
                Task(_DIFF, "drawing the diff", lambda stop: work(cancel=stop), deliver)
            )

    def timed(self) -> dict[str, Any]:
        """The options that choose what is timed: one dtype, at the chosen shape or a few sizes."""
        ran = [result.case.dtype for result in self.grid if result.status != "skipped"]
        usual = (
            "bfloat16" if "bfloat16" in ran and not self.layer.reference else next(iter(ran), None)
        )
        options = self.options | {"dtypes": self.options["dtypes"] or usual}
        if self.shape.strip():
            return options | {"cases": self.shape}
        return options | {"most_elements": _MOST_TIMED_ELEMENTS}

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
