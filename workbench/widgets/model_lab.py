"""A whole-model comparison, as a widget."""

import glob
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from ipywidgets import HTML, Button, Checkbox, Dropdown, IntProgress, Text, VBox

from workbench.api.e2e import ModelReport, e2e, parse_swaps
from workbench.candidates.capture import Candidate, name_of
from workbench.candidates.fingerprint import fingerprint
from workbench.core.case import DTYPES, dtype_name, several
from workbench.core.errors import UsageError
from workbench.core.reports.model import Progress
from workbench.core.targets import fake_names
from workbench.jobs import target_choice
from workbench.views import html, model_figures
from workbench.widgets.candidate_list import CandidateEntry, Frozen, label_of
from workbench.widgets.drawings import Connection, Plot, plotly_loader
from workbench.widgets.lifetime import until_its_cell_runs_again
from workbench.widgets.live_arguments import Followed
from workbench.widgets.parts import error_html, labelled, row
from workbench.widgets.runner import Runner, Task
from workbench.widgets.state import AUTO
from workbench.widgets.watcher import Watcher, job_environment, production, stamps_of


class ModelLab(VBox):
    """Takes the arguments of `e2e`, and starts at once, in eager mode unless told otherwise.

    A change of a control clears the result, and Run starts again; an edit of a swapped kernel does
    both, as does a change to the model. `wait()` blocks, and gives the report.
    """

    op = None

    def __init__(
        self,
        model: Any,
        custom_ops: str | Iterable[str] = "all",
        *,
        swap: Mapping[str, Candidate] | None = None,
        target: Any = None,
        dtype: Any = None,
        enforce_eager: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        self.add_class("workbench-panel")
        self._name, target = name_of(model), target or ""
        self._arguments = Followed({"model": model, **options})
        self.report: ModelReport | None = None
        self.error: Exception | None = None
        self._runner = Runner(self._show_activity, self._show_error)
        labels = _labels([*(swap or {}).values()])
        self._offers = {
            label: CandidateEntry(each) for label, each in zip(labels, (swap or {}).values())
        }
        self._swapped: dict[str, CandidateEntry] | None = None  # None until a run starts.
        self._key: object = None

        targets = [
            (AUTO, ""),
            *((name, name) for name in ("cpu", "cuda", "rocm", *fake_names())),
        ]
        targets += [(getattr(target, "name", str(target)), target)] * all(
            target != t for _, t in targets
        )
        dtypes = [("its own", ""), *((name, name) for name in DTYPES)]
        swaps = " ".join(f"{text}={label}" for text, label in zip(swap or {}, labels))
        self.ops = labelled(
            Text, "Ops", 230, value=" ".join(several(custom_ops)), placeholder="none +RMSNorm"
        )
        self.swaps = labelled(Text, "Swap", 330, value=swaps, placeholder="rms_norm@17=my_kernel")
        self.target = labelled(Dropdown, "Target", 160, options=targets, value=target)
        self.dtype = labelled(Dropdown, "Dtype", 130, options=dtypes, value=dtype_name(dtype or ""))
        self.eager = labelled(Checkbox, "Eager", 70, indent=False, value=enforce_eager)
        controls = (self.ops, self.swaps, self.target, self.dtype, self.eager)
        for control in controls:
            control.observe(lambda _: self.cancel(), "value")

        self._verdict, self._doing, self._details = (
            HTML(layout={"flex": "1 1 300px"}),
            HTML(),
            HTML(),
        )
        self._verdict.add_class("workbench-verdict")
        self._bar = IntProgress(layout={"width": "110px", "height": "14px"})
        self._run, self._cancel, self._open = (
            Button(description=label, layout={"width": "auto"})
            for label in ("Run again", "Cancel", "Open that layer in a Lab")
        )
        self._run.on_click(lambda _: self.run())
        self._cancel.on_click(lambda _: self.cancel())
        self._open.on_click(lambda _: self.open_lab())
        self.plots, self._lab = (Plot(), Plot(), Plot()), VBox()
        status = row(
            self._verdict, self._doing, self._bar, self._cancel, self._run, min_height="36px"
        )
        self.children = [
            row(*controls),
            status,
            *self.plots,
            self._details,
            self._open,
            self._lab,
            plotly_loader(),
            Connection(self, self._runner.lock),
        ]
        self._watcher = Watcher(self)
        until_its_cell_runs_again(self.close)
        self.run()

    def run(self) -> None:
        with self._runner.lock:
            self.cancel()
            try:
                swaps = parse_swaps(self.swaps.value.split())
            except UsageError as error:
                return self._show_error(error)
            for label in swaps.values():
                self._offers.setdefault(label, CandidateEntry(label))
            self._swapped = {text: self._offers[label] for text, label in swaps.items()}
            frozen, arguments, self._key = self._look()
            choices = {
                "custom_ops": self.ops.value,
                "swap": {text: each.value for text, each in frozen.items()},
                "target": self.target.value or None,
                "dtype": self.dtype.value or None,
                "enforce_eager": self.eager.value,
            }

            def work(stop: threading.Event) -> ModelReport:
                if reason := "\n".join(each.reason for each in frozen.values() if each.reason):
                    where = target_choice.resolve(choices["target"], arguments.get("cluster"))
                    return ModelReport(self._name, where.name, False, reason=reason)
                return e2e(**arguments, **choices, on_progress=self._show_progress, cancel=stop)

            self._runner.submit(Task(0, "comparing", work, self._show))

    def cancel(self) -> None:
        with self._runner.lock:
            self._runner.clear()
            self._show(None)

    def wait(self, timeout: float | None = None) -> ModelReport | None:
        """Raises what went wrong in the background."""
        self.catch_up()
        self._runner.wait(timeout, self.cancel)
        if self.error:
            raise self.error
        return self.report

    def open_lab(self) -> Any:
        """Below this widget, a Lab on the real inputs of the layer at fault."""
        with self._runner.lock:
            self.catch_up()
            self._close_lab()
            if self.report is not None:
                self._lab.children = [self.report.lab()]
                return self._lab.children[0]
            return None

    def close(self) -> None:
        if hasattr(self, "_watcher"):
            with self._runner.lock:
                self._watcher.stop()
                self._runner.clear()
                self._swapped = None
                self._close_lab()
        super().close()

    def _close_lab(self) -> None:
        for lab in self._lab.children:
            lab.close()
        self._lab.children = []

    def _look(self) -> tuple[dict[str, Frozen], dict[str, Any], object]:
        """The swaps and the other arguments, and a key that changes when any of them does."""
        frozen = {text: offer.frozen() for text, offer in (self._swapped or {}).items()}
        arguments = self._arguments.now()
        read = [*_files_at(arguments["model"]), *_files_at(arguments.get("image"))]
        self._watcher.watch([*read, *(file for each in frozen.values() for file in each.files)])
        keys = [each.key for each in frozen.values()], fingerprint(arguments), stamps_of(read)
        return frozen, arguments, (keys, job_environment(), production())

    def catch_up(self, *_: object) -> None:
        with self._runner.lock:
            if self._swapped is not None and self._look()[2] != self._key:
                self.run()

    on_kernel = catch_up

    def _show(self, report: ModelReport | None) -> None:
        self._close_lab()  # It holds the inputs and the kernel of an earlier run.
        self.report, self.error = report, None
        figures = [] if report is None else model_figures.of_model(report)
        for plot, figure in zip(self.plots, [*figures, None, None, None]):
            plot.show(figure)
        if report is None:
            words = html.banner("could_not_run", self._name, "NO VERDICT")
        else:
            words = html.model_banner(report)
        self._verdict.value = html.panel(words)
        self._details.value = "" if report is None else html.panel(html.model_details(report))
        self._open.layout.display = None if report is not None and report.failing_call else "none"

    def _show_error(self, error: Exception) -> None:
        self.error, self._details.value = error, error_html(error)
        self._show_activity("")

    def _show_activity(self, doing: str) -> None:
        self._doing.value, self._bar.value = html.panel(html.remarks([doing])), 0
        for part in (self._bar, self._cancel):
            part.layout.display = None if doing else "none"
        self._run.layout.display = "none" if doing else None

    def _show_progress(self, progress: Progress) -> None:
        self._show_activity(progress.doing)
        self._bar.max, self._bar.value = progress.planned, progress.done

    def __repr__(self) -> str:
        return f"ModelLab({self._name!r})"


def _files_at(place: Any) -> list[str]:
    if not isinstance(place, str | os.PathLike):
        return []
    path = os.path.expanduser(place)
    return glob.glob(f"{glob.escape(path)}/*") or [path]


def _labels(candidates: list[Candidate]) -> list[str]:
    """One word for each."""
    words = ["_".join(label_of(each).split()) for each in candidates]
    is_clash = [candidates[words.index(word)] != each for word, each in zip(words, candidates)]
    return [f"{word}#{at + 1}" if is_clash[at] else word for at, word in enumerate(words)]
