"""Keeps the results in step with the choices. Every widget is a view of one session."""

import os
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from traitlets import Any as Anything
from traitlets import Bool, Int, Tuple, Unicode, observe

from workbench.api.bench import bench
from workbench.api.check import CheckReport, check
from workbench.api.diff import diff
from workbench.api.history import History
from workbench.candidates import cells
from workbench.candidates.capture import PRODUCTION, Candidate, name_of
from workbench.candidates.op_ref import OpRef
from workbench.candidates.snapshot import Snapshot
from workbench.core import targets
from workbench.core.case import EXAMPLE, VALUES, Case, dtype_name
from workbench.core.declarations import FakeDevice
from workbench.core.errors import UsageError
from workbench.core.reports.check import FATAL_KINDS
from workbench.core.reports.diff import Diff
from workbench.core.targets import Target
from workbench.jobs import target_choice
from workbench.jobs.entries import Job, list_implementations
from workbench.widgets.candidate_list import CandidateEntry, Frozen, OpEntry, ReferenceEntry
from workbench.widgets.runner import Runner
from workbench.widgets.watcher import Watcher, job_environment, production
from workbench.workers import pool

ALL, AUTO = "all", "default"
_MOST_TIMED_ELEMENTS = 5_000_000  # Unless a shape is asked for: an edit should be timed in seconds.
_CHECK, _DIFF, _LIST, _ACTION, _GRID, _QUICK_TIMING, _TIMING = range(7)
_QUICK_PEERS = ["eager", "aten", "vllm", "liger", PRODUCTION]


class _Sources(NamedTuple):
    """All that the results depend on, beside the choices."""

    layer: Frozen
    candidate: Frozen
    against: Frozen
    key: object  # Of the layer, the candidate and the environment.
    production: object


def _is_fatal(report: CheckReport) -> bool:
    return report.failure is not None and report.failure.first.kind in FATAL_KINDS


class Session(Runner):
    """Set a choice and the results follow, in the background. `wait()` blocks until they have."""

    # The choices.
    candidate = Unicode()
    target = Unicode(AUTO)
    cluster = Unicode(None, allow_none=True)
    dtype = Unicode(ALL)
    values = Unicode(ALL)
    shape = Unicode()  # As "rows=4 width=1000".
    backward = Bool(False)
    case = Anything()  # The one in the diff,
    against = Unicode()  # the candidate that it is compared with,
    output = Anything()  # and the part of it that is shown.
    window = Anything()
    # The results, beside `report`. Each is cleared as soon as it no longer describes the choices.
    grid = Tuple()
    diff = Anything()
    timing = Anything()
    # The state.
    snapshot = Anything()
    names = Tuple()
    implementations = Tuple()  # The op's own, once a worker has listed them.
    last_run = Anything()
    edits = Int()  # Counts the restarts, except those that only a change in production causes.
    is_timing_unfinished = Bool(False)  # A timing is still to come, or was cancelled.
    is_closed = Bool(False)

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
        self._layer = OpEntry(op, example, kwargs, world_size)
        self.layer = layer = self._layer.first
        super().__init__(**choices, cluster=cluster, dtype=dtype_name(dtype))
        self._device = target if isinstance(target, FakeDevice) else None
        if where := targets.parse(target):
            self.target = where.name if self._device else str(target or where.name).strip().lower()
        self.history = History(history)
        self.wanted: set[str] = set()
        self.candidates: dict[str, CandidateEntry] = {}
        self._seen: _Sources | None = None
        self._has_compiled_peer: set[Any] = set()
        default = ReferenceEntry(self._layer) if layer.reference else PRODUCTION
        self.candidate = self._register(default)
        for kernel in [*cells.kernels.values()]:
            self.on_kernel(kernel)
        if isinstance(op, OpRef) and isinstance(candidate, Snapshot):  # From a model's report.
            self.candidate = self._register(CandidateEntry.behind(candidate), candidate.name)
        elif candidate is not None:
            self.candidate = self._register(candidate)
        self._watcher = Watcher(self)

    @property
    def op(self) -> str:
        return self.layer.name

    @property
    def options(self) -> dict[str, Any]:
        """The target, cluster and dtypes, as the calls take them."""
        is_own = self._device and self.target == f"fake:{self._device.name}"
        target = self._device if is_own else None if self.target == AUTO else self.target
        dtypes = None if self.dtype == ALL else self.dtype
        return {"target": target, "cluster": self.cluster, "dtypes": dtypes}

    def where(self) -> Target:
        """This may start a worker or reach a cluster, so it belongs in the background."""
        return target_choice.resolve(self.options["target"], self.cluster)

    @property
    def cases(self) -> list[Case] | None:
        """None for the full check. The shape may name a dtype or values that a menu leaves open."""
        if self.values == ALL and not self.shape.strip():
            return None
        case = Case.parse(f"{self.dtype} values={self.values} {self.shape}")
        for menu, chosen, written in (
            ("Dtype", self.dtype, case.dtype),
            ("Input", self.values, case.values),
        ):
            if chosen != ALL and dtype_name(chosen) != written:
                raise UsageError(f"{menu} is {chosen}, but Shape says {written}; change either")
        case = case.changed(dtype="") if case.dtype == ALL else case
        families = (*[EXAMPLE] * bool(self.layer.reference), *VALUES)
        return [case.changed(values=each) for each in families] if case.values == ALL else [case]

    def timed(self) -> dict[str, Any]:
        """The options that choose what is timed: one dtype, at the chosen shape or a few sizes."""
        ran = [result.case.dtype for result in self.grid if result.status != "skipped"]
        prefers_bfloat16 = "bfloat16" in ran and not self.layer.reference
        usual = "bfloat16" if prefers_bfloat16 else next(iter(ran), None)
        options = self.options | {"dtypes": self.options["dtypes"] or usual}
        if self.shape.strip():
            return options | {"cases": self.shape}
        return options | {"most_elements": _MOST_TIMED_ELEMENTS}

    def start(self) -> None:
        """Check again, and from now on follow every change."""
        self._is_started, self.is_closed = True, False
        self.refresh()

    def want(self, result: str) -> None:
        """A widget asks for "diff" or "timing", which are computed only if one does."""
        with self.lock:
            self.wanted.add(result)
            if self.report is not None:
                self._follow_up()

    def add(self, candidate: Candidate, name: str | None = None) -> None:
        """Add this candidate to the menu, and choose it."""
        with self.lock:
            name = self._register(candidate, name)
            if self.candidate == name:
                self.refresh()
            self.candidate = name

    def _register(self, candidate: Candidate | CandidateEntry, name: str | None = None) -> str:
        entry = candidate if isinstance(candidate, CandidateEntry) else CandidateEntry(candidate)
        self.candidates[name := name or entry.label] = entry
        self.names = tuple(self.candidates)
        return name

    def on_kernel(self, kernel: cells.CellKernel) -> None:
        if kernel.is_for(self.op) and not self.is_closed:
            self.add(kernel)

    def close(self) -> None:
        """Stop following the code, and clear the results."""
        with self.lock:
            self._is_started, self.is_closed = False, True
            self._watcher.stop()
            self.cancel()
            self._forget()
            self.edits += 1

    @observe("candidate", "target", "cluster", "dtype", "values", "shape", "backward")
    def refresh(self, change: Any = None) -> None:
        if self._is_started:
            with self.lock:
                self._begin(self._freeze())

    def catch_up(self) -> None:
        with self.lock:
            if not (self._is_started and (before := self._seen)):
                return
            seen = self._seen = self._freeze()
            if seen.key != before.key or seen.production != before.production:
                self._begin(seen, is_an_edit=seen.key != before.key)
            elif seen.against.key != before.against.key:
                self.diff = None
                self._show_diff()

    def _freeze(self) -> _Sources:
        for name in filter(None, (self.candidate, self.against)):
            if name not in self.candidates:
                self._register(name)
        layer, candidate = self._layer.frozen(), self.candidates[self.candidate].frozen()
        against = self.candidates[self.against].frozen() if self.against else Frozen()
        self._watcher.watch([*layer.files, *candidate.files, *against.files])
        key = (layer.key, candidate.key, job_environment())
        return _Sources(layer, candidate, against, key, production())

    def _forget(self) -> None:
        self.report = self.case = self.diff = self.timing = self.error = None
        self.grid, self.is_timing_unfinished = (), False

    def _begin(self, seen: _Sources, is_an_edit: bool = True) -> None:
        self._drop_tasks(but=None if is_an_edit else _ACTION)
        self._forget()
        self._seen, self.activity = seen, "checking"
        self.layer = seen.layer.value or self.layer
        self.snapshot = seen.layer.value and seen.candidate.value
        self.edits += is_an_edit
        work = partial(self._check, self.snapshot)
        if reason := seen.layer.reason or seen.candidate.reason:
            work = partial(self._explain, reason)
        self.submit(_CHECK, "checking", work, self._on_report)

    def _explain(self, reason: str, stop: threading.Event) -> CheckReport:
        return CheckReport(self.op, name_of(self.candidate), self.where().name, reason=reason)

    def count_cases(self, report: CheckReport) -> None:
        self.show_progress(len(report.results), report.planned)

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
            on_result=self.count_cases,
            cancel=stop,
            echo=False,
        )

    def _on_report(self, report: CheckReport) -> None:
        self.report, self.grid = report, tuple(report.results)
        worst = report.worst_case()
        shown = report.failure.first if report.failure else worst or next(iter(self.grid), None)
        self.case = shown and shown.case
        self._follow_up()
        if not self.layer.reference and not self.implementations:
            self.submit(_LIST, "listing implementations", self._list, self._on_list)
        self._remember(report)

    def _remember(self, report: Any) -> None:
        if self.snapshot:
            self.last_run = self.history.add(self.snapshot, report)

    def _list(self, stop: threading.Event) -> tuple[str, ...]:
        return pool.run(Job(list_implementations, self.where(), (self.op,), cancel=stop))[self.op]

    def _on_list(self, names: tuple[str, ...]) -> None:
        self.implementations = names
        for name in names:
            if name not in self.candidates:
                self._register(Snapshot(name, implementation=True))

    def _follow_up(self) -> None:
        if (report := self.report).status == "could_not_run" or _is_fatal(report):
            return
        if "diff" in self.wanted and self.diff is None:
            self._show_diff()
            if report.failure and len(self.grid) < report.planned:
                work = partial(self._check, self.snapshot, keep_going=True)
                self.submit(_GRID, "running the other cases", work, self._on_grid)
        if "timing" in self.wanted and self.timing is None:
            # torch.compile takes many seconds the first time, so the other peers go ahead of it.
            is_new = (self.target, self.dtype, self.shape) not in self._has_compiled_peer
            is_staged = not (Target(report.target).is_fake or self.layer.world_size)
            is_quick_enough = bool(is_staged and report.failure)
            self.is_timing_unfinished = True
            if is_quick_enough or (is_staged and is_new):
                deliver = partial(self._on_quick_timing, is_quick_enough)
                self.submit(_QUICK_TIMING, "timing", partial(self._time, True), deliver)
            if not is_quick_enough:
                self.submit(_TIMING, "timing", partial(self._time, False), self._on_timing)

    def _on_grid(self, report: CheckReport) -> None:
        if len(report.results) > len(self.grid):
            self.grid = tuple(report.results)

    @observe("against")
    def _on_against(self, change: Any) -> None:
        self.catch_up()
        self._on_case(change)

    @observe("case")
    def _on_case(self, change: Any) -> None:
        with self.lock, self.hold_trait_notifications():
            self.output = self.window = self.diff = None
        self._show_diff()

    @observe("output", "window")
    def _show_diff(self, change: Any = None) -> None:
        with self.lock:
            is_wanted = self.case is not None and "diff" in self.wanted
            if not is_wanted or self.report is None or _is_fatal(self.report):
                return
            assert self._seen
            against = self._seen.against
            view = {"against": against.value, "output": self.output, "window": self.window}
            given = (self.layer, self.snapshot, self.case)

            def work(stop: threading.Event) -> Diff:
                if self.layer.world_size:
                    return Diff(given[2], "A collective has no diff; its report names the rank.")
                if against.reason:
                    return Diff(given[2], against.reason)
                where: Any = self.where()
                return diff(*given, **view, target=where, backward=self.backward, cancel=stop)

            self.submit(_DIFF, "drawing the diff", work, partial(setattr, self, "diff"))

    def _time(self, is_quick: bool, stop: threading.Event) -> Any:
        others = ["eager"] if self.layer.reference else _QUICK_PEERS
        return bench(
            self.layer,
            self.snapshot,
            **self.timed(),
            peers=others if is_quick else None,
            verdict=self.report,
            on_result=lambda report: self.show_progress(len(report.cells), report.planned),
            cancel=stop,
        )

    def _on_quick_timing(self, is_the_last: bool, timing: Any) -> None:
        self.timing, self.is_timing_unfinished = timing, not is_the_last

    def _on_timing(self, timing: Any) -> None:
        self._has_compiled_peer.add((self.target, self.dtype, self.shape))
        if self.timing is not None:
            timing.first_call = self.timing.first_call
        self.timing, self.is_timing_unfinished = timing, False
        if not timing.is_fake:
            self._remember(timing)

    def act(self, label: str, work: Callable[..., Any], deliver: Callable[[Any], None]) -> None:
        """Clear a panel's result, and run `work(op, candidate, stop)`. An edit cancels it."""
        with self.lock:
            self.catch_up()
            deliver(None)
            self.error = None
            if self.snapshot is None:
                raise UsageError("the candidate does not load; fix it first")
            self.submit(_ACTION, label, partial(work, self.layer, self.snapshot), deliver)
