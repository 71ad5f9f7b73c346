"""A whole-model comparison, as a widget."""

import glob
import os
import threading
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from ipywidgets import HTML, Checkbox, Dropdown, Text, VBox

from workbench.api.e2e import ModelReport, e2e, parse_swaps
from workbench.candidates.capture import Candidate, name_of
from workbench.candidates.pickling import fingerprint
from workbench.core.case import DTYPES, dtype_name, several
from workbench.core.errors import UsageError
from workbench.core.reports.model import Progress
from workbench.core.targets import target_names
from workbench.jobs import target_choice
from workbench.views import figures, html
from workbench.widgets.candidate_list import CandidateEntry, Frozen
from workbench.widgets.cell_runs import until_its_cell_runs_again
from workbench.widgets.drawings import Connection, Plot, plotly_loader, show_figures
from workbench.widgets.live_arguments import Followed
from workbench.widgets.parts import button, labelled, menu, pending_banner, row, show_if, status_bar
from workbench.widgets.runner import Runner
from workbench.widgets.session import AUTO
from workbench.widgets.watcher import Watcher, job_environment, production, stamps_of


class ModelLab(Runner, VBox):
    """Takes the arguments of `e2e`, and starts at once, in eager mode unless told otherwise.

    Changing a control clears the result until you press "Run again". Editing a swapped kernel or
    changing the model starts a new run. `wait()` blocks, and gives the report.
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
        self._name, swap, target = name_of(model), swap or {}, target or ""
        self._arguments = Followed({"model": model, **options})
        labels = _labels([*swap.values()])
        self._candidates = {label: CandidateEntry(c) for label, c in zip(labels, swap.values())}
        self._swapped: dict[str, CandidateEntry] | None = None  # None until a run starts.
        self._key: object = None

        targets = menu([(AUTO, ""), *(name for name in target_names() if name != "meta")], target)
        dtypes = menu([("the model's", ""), *DTYPES], "")
        ops, swaps = " ".join(several(custom_ops)), " ".join(map("=".join, zip(swap, labels)))
        self.ops = labelled(Text, "Ops", 230, value=ops, placeholder="none +RMSNorm")
        self.swaps = labelled(Text, "Swap", 330, value=swaps, placeholder="rms_norm@17=my_kernel")
        self.target = labelled(Dropdown, "Target", 160, options=targets, value=target)
        self.dtype = labelled(Dropdown, "Dtype", 130, options=dtypes, value=dtype_name(dtype or ""))
        self.eager = labelled(Checkbox, "Eager", 70, indent=False, value=enforce_eager)
        controls = (self.ops, self.swaps, self.target, self.dtype, self.eager)
        for control in controls:
            control.observe(lambda _: self.cancel(), "value")

        self.plots, self._details, self._lab = (Plot(), Plot(), Plot()), HTML(), VBox()
        self._open = button(self, "Open that layer in a Lab", self.open_lab)
        top = row(*controls), status_bar(self, self.run, self._banner, "")
        results = *self.plots, self._details, self._open, self._lab
        self.children = [*top, *results, plotly_loader(), Connection(self, self.lock)]
        self.on("report", self._draw)
        self._watcher = Watcher(self)
        until_its_cell_runs_again(self.close)
        self.run()

    def run(self) -> None:
        with self.lock:
            self.cancel()
            try:
                swaps = parse_swaps(self.swaps.value.split())
            except UsageError as error:
                self.error = error
                return
            for label in swaps.values():
                self._candidates.setdefault(label, CandidateEntry(label))
            self._swapped = {text: self._candidates[label] for text, label in swaps.items()}
            frozen, arguments, self._key = self._freeze()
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
                return e2e(**arguments, **choices, on_progress=self._show_step, cancel=stop)

            self.submit(0, "comparing", work, partial(setattr, self, "report"))

    def cancel(self) -> None:
        with self.lock:
            super().cancel()
            self.report = self.error = None

    def open_lab(self) -> Any:
        """Below this widget, a Lab on the real inputs of the layer at fault."""
        with self.lock:
            self.catch_up()
            self._close_lab()
            if self.report is not None:
                self._lab.children = [self.report.lab()]
                return self._lab.children[0]
            return None

    def close(self) -> None:
        if hasattr(self, "_watcher"):
            with self.lock:
                self._watcher.stop()
                self._drop_tasks()
                self._swapped = None
                self._close_lab()
        super().close()

    def _close_lab(self) -> None:
        for lab in self._lab.children:
            lab.close()
        self._lab.children = []

    def _freeze(self) -> tuple[dict[str, Frozen], dict[str, Any], object]:
        """The swaps and the other arguments, and a key that changes when any of them does."""
        frozen = {text: entry.frozen() for text, entry in (self._swapped or {}).items()}
        arguments = self._arguments.now()
        read = [*_files_at(arguments["model"]), *_files_at(arguments.get("image"))]
        self._watcher.watch([*read, *(file for each in frozen.values() for file in each.files)])
        keys = [each.key for each in frozen.values()], fingerprint(arguments), stamps_of(read)
        return frozen, arguments, (keys, job_environment(), production())

    def catch_up(self, *_: object) -> None:
        with self.lock:
            if self._swapped is not None and self._freeze()[2] != self._key:
                self.run()

    on_kernel = catch_up

    def _banner(self) -> str:
        report = self.report
        return pending_banner(self, self._name) if report is None else html.model_banner(report)

    def _draw(self) -> None:
        self._close_lab()  # It holds the inputs and the kernel of an earlier run.
        report = self.report
        show_figures(self.plots, [] if report is None else figures.of_model(report))
        self._details.value = "" if report is None else html.panel(html.model_details(report))
        show_if(report is not None and report.failing_call, self._open)

    def _show_step(self, step: Progress) -> None:
        self.activity, self.progress = step.doing, (step.done, step.planned)

    def __repr__(self) -> str:
        return f"ModelLab({self._name!r})"


def _files_at(place: Any) -> list[str]:
    if not isinstance(place, str | os.PathLike):
        return []
    path = os.path.expanduser(place)
    return glob.glob(f"{glob.escape(path)}/*") or [path]


def _labels(candidates: list[Candidate]) -> list[str]:
    """One word for each."""
    words = ["_".join(CandidateEntry(each).label.split()) for each in candidates]
    is_clash = [candidates[words.index(word)] != each for word, each in zip(words, candidates)]
    return [f"{word}#{at + 1}" if is_clash[at] else word for at, word in enumerate(words)]
