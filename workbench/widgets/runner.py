"""Does a widget's work in the background, the most urgent first, and says how it is going."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from traitlets import Any as Anything
from traitlets import HasTraits, Tuple, Unicode

from workbench.workers.protocol import Cancelled

Work = Callable[[threading.Event], Any]  # The event tells it to stop.


class _Task(NamedTuple):
    priority: int
    label: str
    work: Work
    deliver: Callable[[Any], None]
    stop: threading.Event


class Runner(HasTraits):
    report = Anything()
    error = Anything()
    activity = Unicode()
    progress = Tuple((0, 0))

    def __init__(self, **traits: Any) -> None:
        self.lock = threading.Condition()
        self._wanted: dict[int, _Task] = {}
        self._running: _Task | None = None
        self._is_active, self._progress_shown = False, 0.0
        super().__init__(**traits)

    def catch_up(self) -> None:
        """Start again whatever a change to the code, its inputs or production has outdated."""
        raise NotImplementedError

    def submit(self, priority: int, label: str, work: Work, deliver: Callable[[Any], None]) -> None:
        """The lowest priority goes first. A task replaces an older one of the same priority."""
        with self.lock:
            self._wanted[priority] = _Task(priority, label, work, deliver, threading.Event())
            if self._running and self._running.priority >= priority:
                self._running.stop.set()  # If it is still wanted, it starts again afterwards.
            if not self._is_active:
                self._is_active = True
                threading.Thread(target=self._serve, daemon=True).start()

    def _drop_tasks(self, but: int | None = None) -> None:
        with self.lock:
            self._wanted = {at: task for at, task in self._wanted.items() if at == but}
            if self._running:
                self._running.stop.set()

    def cancel(self) -> None:
        with self.lock:
            self._drop_tasks()
            self.activity = ""

    def wait(self, timeout: float | None = None) -> Any:
        """The report, once all work is done. Raises what went wrong in the background."""
        self.wait_until(lambda: False, timeout)
        if self.error:
            raise self.error
        return self.report

    def wait_until(self, is_enough: Callable[[], bool], timeout: float | None = None) -> None:
        """Or until all work is done."""
        self.catch_up()
        try:
            with self.lock:
                if not self.lock.wait_for(lambda: not self._is_active or is_enough(), timeout):
                    doing = self._running.label if self._running else "working"
                    raise TimeoutError(f"still {doing} after {timeout} s")
        except KeyboardInterrupt:
            self.cancel()
            raise

    def show_progress(self, done: int, planned: int) -> None:
        if time.monotonic() - self._progress_shown > 0.15:
            self._progress_shown, self.progress = time.monotonic(), (done, planned)

    def guarded(self, callback: Callable[[], object]) -> Callable[..., None]:
        """In a browser, a callback's error would reach only the log. This shows it too."""

        def run(*_: object) -> None:
            try:
                callback()
            except Exception as error:
                self.error = error
                raise

        return run

    def on(self, names: str, draw: Callable[[], object]) -> None:
        """Draw now, and whenever one of these traits changes."""
        self.observe(self.guarded(draw), names.split())
        draw()

    def _serve(self) -> None:
        while task := self._next():
            try:
                result = task.work(task.stop)
                with self.lock:
                    if self._finish(task):
                        task.deliver(result)
            except Cancelled:
                pass
            except Exception as error:
                with self.lock:
                    # Unless the task was replaced before it failed.
                    if self._finish(task) or not task.stop.is_set():
                        self.error = error

    def _next(self) -> _Task | None:
        with self.lock:
            task = self._running = self._wanted[min(self._wanted)] if self._wanted else None
            self.activity, self.progress = task.label if task else "", (0, 0)
            if task:
                task.stop.clear()
            else:
                self._is_active = False
            self.lock.notify_all()
            return task

    def _finish(self, task: _Task) -> bool:
        self._running = None
        return self._wanted.get(task.priority) is task and bool(self._wanted.pop(task.priority))
