"""`e2e`, as the caller's process runs it."""

import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench import api
from workbench.api.check import CheckReport, check
from workbench.candidates.bundle import freeze_value
from workbench.candidates.capture import Candidate, freeze
from workbench.core.case import DTYPES, dtype_name, several
from workbench.core.declarations import FakeDevice
from workbench.core.errors import CouldNotRun, UsageError
from workbench.core.reports.model import Progress
from workbench.core.targets import Target
from workbench.core.tracebacks import headline
from workbench.jobs import target_choice
from workbench.jobs.e2e.result import FailingCall, ModelResult
from workbench.jobs.entries import Job, run_comparison
from workbench.jobs.requests import ModelRequest
from workbench.views.html import model_html
from workbench.views.text import model_text
from workbench.workers import pool
from workbench.workers.protocol import WorkerLost

_MOST_NEW_TOKENS = 4096


class ModelReport(ModelResult):
    where: Target | None = None
    __str__ = model_text
    _repr_html_ = model_html

    def _at_fault(self) -> FailingCall:
        if self.failing_call is None:
            raise UsageError("no call was found at fault, so there are no inputs to check")
        return self.failing_call

    @cached_property
    def inputs(self) -> tuple[Any, ...]:
        """The real arguments of the first call at fault."""
        example = self._at_fault().layer.example
        assert example and example.pickled
        return pickle.loads(example.pickled)[0]

    def check(self, **options: Any) -> CheckReport:
        """Check the kernel at fault, starting from that layer's real inputs."""
        failing_call = self._at_fault()
        options.setdefault("target", self.where)
        return check(failing_call.layer, failing_call.candidate, **options)

    def lab(self, **options: Any) -> Any:
        """The same, in a Lab."""
        failing_call, where = self._at_fault(), self.where
        assert where
        usual = {"target": where.declaration or where.name, "cluster": where.cluster}
        return api.make_lab(failing_call.layer, failing_call.candidate, **usual | options)


def _print_progress(progress: Progress) -> None:
    print(f"[{progress.done + 1}/{progress.planned}] {progress.doing}", file=sys.stderr, flush=True)


def _save(model: Any, path: Path) -> None:
    """The worker maps the file, so the weights are not held twice on the way."""
    import cloudpickle
    import torch

    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"the model is a name, a folder or a module, not {type(model).__name__}")
    if any(hasattr(vars(module).get("forward"), "is_layerops") for module in model.modules()):
        raise UsageError("the model is already patched; call that patch's undo() first")
    try:
        torch.save(model, path, pickle_module=cloudpickle)
    except Exception as error:
        raise CouldNotRun(f"the model cannot be sent to a worker: {headline(error)}") from None


def _read_image(image: str | os.PathLike[str]) -> bytes:
    try:
        return Path(image).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the image {image}: {error.strerror}") from None


def parse_swaps(words: Iterable[str]) -> dict[str, str]:
    """From words such as "rms_norm=my.py:f"."""
    swaps: dict[str, str] = {}
    for word in words:
        text, _, candidate = word.partition("=")
        if not (text and candidate):
            raise UsageError(f"write a swap as rms_norm=my.py:function, not as {word!r}")
        if swaps.setdefault(text, candidate) != candidate:
            raise UsageError(f"{text} is swapped twice")
    return swaps


def e2e(
    model: Any,
    custom_ops: str | Iterable[str] | None = None,
    *,
    swap: Mapping[str, Candidate] | None = None,
    target: str | FakeDevice | None = None,
    cluster: str | None = None,
    enforce_eager: bool = False,
    dtype: Any = None,
    prompt: str | None = None,
    image: str | os.PathLike[str] | None = None,
    inputs: Mapping[str, Any] | None = None,
    new_tokens: int = 24,
    trust_remote_code: bool = False,
    timeout: float = pool.DEFAULT_TIMEOUT,
    on_progress: Callable[[Progress], None] | None = _print_progress,
    cancel: threading.Event | None = None,
) -> ModelReport:
    """Does the model say the same with its layers swapped? Your own model object is not changed.

    `model` is a name on the Hub, a folder or a transformers model. `custom_ops` and `swap` are as
    for `layerops.patch`, with any candidate. `inputs`, the keyword arguments of one forward pass,
    take the place of `prompt` and `image`. `timeout` is for one call of a candidate.
    """
    where = target_choice.resolve(target, cluster)
    is_name = isinstance(model, str | os.PathLike)
    name = str(model) if is_name else getattr(model, "name_or_path", "") or type(model).__name__
    dtype = dtype and dtype_name(dtype)
    if dtype and dtype not in DTYPES:
        raise UsageError(f"unknown dtype {dtype!r}; use one of {', '.join(DTYPES)}")
    if not 0 <= new_tokens <= _MOST_NEW_TOKENS:
        raise UsageError(f"new_tokens must be from 0 to {_MOST_NEW_TOKENS}, not {new_tokens}")
    if inputs is not None and (prompt is not None or image is not None):
        raise UsageError("give inputs, or a prompt and an image, but not both")
    report = ModelReport(name, where.name, not enforce_eager)

    def on_event(event: Progress | ModelResult) -> None:
        if isinstance(event, ModelResult):  # So far, in case the worker is lost.
            vars(report).update(vars(event))
        elif on_progress:
            on_progress(event)

    try:
        with tempfile.TemporaryDirectory() as folder:
            saved: str | bytes | None = None
            if not is_name:
                _save(model, path := Path(folder, "model.pt"))
                saved = path.read_bytes() if cluster else str(path)
            request = ModelRequest(
                name,
                saved,
                () if custom_ops is None else several(custom_ops),
                {text: freeze(candidate) for text, candidate in (swap or {}).items()},
                enforce_eager,
                dtype,
                prompt,
                None if image is None else _read_image(image),
                None if inputs is None else freeze_value(dict(inputs), "the inputs"),
                new_tokens,
                trust_remote_code,
            )
            job = Job(run_comparison, where, request, timeout, on_event, cancel)
            vars(report).update(vars(pool.run(job)))
            report.ran_on = job.located(report.ran_on)
    except CouldNotRun as reason:
        report.reason = str(reason)
    except WorkerLost as lost:
        if lost.activity.is_candidate and report.noise:
            report.failure = lost.reason
        else:
            report.reason = lost.reason
    report.where = where
    return report
