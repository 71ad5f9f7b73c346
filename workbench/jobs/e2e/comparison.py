"""A whole-model comparison, as the worker runs it."""

import contextlib
import gc
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from layerops.dispatch.call_site import CallSite, Hook
from layerops.integrations.patch import Patch, Plan
from layerops.integrations.transformers.discovery import Swap
from workbench.candidates.capture import PRODUCTION
from workbench.candidates.op_ref import OpRef
from workbench.candidates.snapshot import Snapshot
from workbench.core.case import dtype_name
from workbench.core.errors import CouldNotRun, KernelFault, UsageError
from workbench.core.reports.model import Distance, Drift, Generation, LayerResult, Progress
from workbench.core.tracebacks import describe
from workbench.devices.device import VERSIONS, Device
from workbench.devices.factory import select
from workbench.jobs.check.kernel_loader import load_kernel
from workbench.jobs.check.loaded_kernel import prepare
from workbench.jobs.e2e import noise
from workbench.jobs.e2e.bisection import bisect
from workbench.jobs.e2e.call_counts import CallCounts
from workbench.jobs.e2e.drift import Trace, trace
from workbench.jobs.e2e.failing_call import pack_failing_call
from workbench.jobs.e2e.generation import Decoding, generate
from workbench.jobs.e2e.layer_check import LayerCheck
from workbench.jobs.e2e.model_loader import load_model
from workbench.jobs.e2e.offload import Offload
from workbench.jobs.e2e.result import ModelResult
from workbench.jobs.e2e.scorer import Scorer
from workbench.jobs.e2e.torch_settings import OwnSettings
from workbench.jobs.requests import ModelRequest
from workbench.workers.channel import Channel
from workbench.workers.remote import Remote

_RETIMED = 12  # Tokens.


def run(request: ModelRequest, device: Device, channel: Channel) -> ModelResult:
    if not device.has_values:
        raise UsageError(f"{device.target.name} has no values to compare; use another target")
    device.start_job()
    try:
        with torch.no_grad():
            return _Comparison(request, device, channel).run()
    finally:
        channel.needs_restart = True  # It has run the model's code, and any promoted kernel.


@contextlib.contextmanager
def _patiently(channel: Channel) -> Iterator[None]:
    """A download is slow, and no hang."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(5):
            channel.still_working()

    (thread := threading.Thread(target=beat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _require_distinct_modules(snapshots: Iterable[Snapshot]) -> None:
    paths: dict[str, str] = {}
    for snapshot in snapshots:
        for name, path in snapshot.module_paths().items():
            if paths.setdefault(name, path) != path:
                raise CouldNotRun(
                    f"the swaps import two modules called {name}, {paths[name]} and {path}; "
                    "a model's process can hold only one, so rename the other"
                )


class _Comparison:
    def __init__(self, request: ModelRequest, device: Device, channel: Channel) -> None:
        self.request, self.device, self.channel = request, device, channel
        self.is_timed = not device.target.is_fake
        self.done, self.planned = 0, 3 + noise.RUNS + (3 + self.is_timed) * bool(request.new_tokens)
        self.begin(f"loading {request.name}")
        with _patiently(channel):
            self.loaded = load_model(request)
        self.model = self.loaded.model
        self.offload = Offload(device, channel, self.model.dtype)
        self.plan = self._plan()
        select(device)
        self.scorer = Remote(Scorer, device.target, channel)
        self.layer_check = LayerCheck(self.offload, self.scorer)
        self.call_counts = CallCounts()
        self.report = ModelResult(
            request.name,
            device.target.name,
            not request.enforce_eager,
            device.describe(),
            dtype_name(self.model.dtype),
            dtype_name(self.offload.dtype),
            left=self.plan.found.left,
            observations=device.observations,
            versions=VERSIONS | {"transformers": version("transformers")},
        )

    def begin(self, doing: str) -> None:
        self.planned = max(self.planned, self.done + 1)
        self.channel.begin(doing)
        self.channel.emit(Progress(doing, self.done, self.planned))
        self.done += 1

    def _plan(self) -> Plan:
        """With None for each of the user's kernels, until `_load_kernels`."""
        swaps = self.request.swaps
        choices = {
            text: snapshot.name if snapshot.implementation and snapshot.name != PRODUCTION else None
            for text, snapshot in swaps.items()
        }
        try:
            plan = Plan(self.model, self.request.selection, choices)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if not plan.found.swaps:
            raise CouldNotRun(f"no layer of {self.request.name} computes one of our ops")
        _require_distinct_modules(swaps.values())
        for op, text in {(place.op, text) for place, text in plan.swap_names.items()}:
            if not swaps[text].implementation:  # Apart, so that one that cannot load says so now.
                prepare(OpRef(op), swaps[text], self.device, self.channel).runner.close()
        return plan

    def _load_kernels(self) -> None:
        """Only once the model has run without them, since they may patch what it calls."""
        plan, kernels = self.plan, {}
        for text, snapshot in self.request.swaps.items():
            if not snapshot.implementation:
                with (settings := OwnSettings()).applied():
                    kernel = kernels[text] = load_kernel(None, snapshot, self.device, self.channel)
                if isinstance(kernel, torch.nn.Module):
                    kernel.to(self.device.torch_device)
                self.offload.settings[id(kernel)] = settings
        for swap, choice in plan.chosen.items():
            plan.chosen[swap] = kernels.get(plan.swap_names.get(swap.layer_id, ""), choice)

    def patched(self, hook: Hook | None, swaps: Iterable[Swap] | None = None) -> Patch:
        chosen = self.plan.chosen
        if not self.request.enforce_eager and swaps is None:
            gc.collect()  # Frees the keys of earlier sites, so that torch's cache knows the graph.
        return Patch(
            self.model, chosen if swaps is None else {s: chosen[s] for s in swaps}, {}, hook
        )

    @contextlib.contextmanager
    def recorded(self, hook: Hook) -> Iterator[None]:
        with self.patched(hook) as patch:
            try:
                yield
            finally:
                self.call_counts.add(patch)

    def forward(self, doing: str, forward: Callable[..., Any] | None = None) -> Trace:
        self.begin(doing)
        self.report.forward_passes += 1
        return trace(self.loaded, forward)

    def run(self) -> ModelResult:
        report = self.report
        try:
            original = self.forward("running the model as it is")
        except Exception as error:
            raise CouldNotRun(f"the unpatched model does not run: {describe(error)}") from None
        if original.logits.isnan().any():
            raise CouldNotRun(f"the unpatched model gives NaN in {report.dtype}; try another dtype")
        report.positions = len(original.logits)
        report.noise, noise_by_block = noise.measure(
            self.model,
            self.plan,
            self.offload,
            original,
            partial(self.forward, "measuring its rounding noise"),
        )
        self.scorer.call(Scorer.keep, original)
        if self.request.new_tokens:
            try:
                report.before = self._generation("generating with the model as it is", False)
            except Exception as error:
                raise CouldNotRun(
                    f"the unpatched model does not generate: {describe(error)}"
                ) from None
        self.channel.emit(report)
        self._load_kernels()
        try:
            self._compare(noise_by_block)
            if self.request.new_tokens:
                self._generate()
        except (Exception, SystemExit, KernelFault) as error:
            if not self.plan.chosen:
                raise CouldNotRun(
                    f"it does not run even with no op swapped: {describe(error)}"
                ) from None
            if not any(result.fault for result in self.layer_check.results.values()):
                report.failure = f"the patched model raises {describe(error)}"
        self._list_layers()
        self.channel.emit(report)
        if report.status == "failed" and not self.channel.needs_restart:
            self._find_fault(report.noise)
        return report

    def _compare(self, noise_by_block: dict[str, float]) -> None:
        with self.recorded(self.layer_check):
            if self.request.enforce_eager:
                patched = self.forward("checking each swapped call")
            else:
                compiled = torch.compile(self.model, dynamic=False)
                patched = self.forward("compiling, and checking each swapped call", compiled)
        self.report.output = self.scorer.call(Scorer.distance, patched)
        for name, drift in self.scorer.call(Scorer.drift, patched.blocks).items():
            self.report.drift.append(Drift(name, *drift, noise_by_block[name]))

    def _generation(self, doing: str, is_patched: bool, count: int | None = None) -> Generation:
        compiled = not self.request.enforce_eager and (is_patched or self.is_timed)
        self.begin(doing + ", compiled" * compiled)
        # Compiling may take longer than a candidate's call is given.
        is_candidate = is_patched and bool(self.offload.settings) and not compiled
        step = partial(self.channel.begin, doing, None, is_candidate)
        found = generate(self.loaded, count or self.request.new_tokens, step, compiled)
        return found if self.is_timed else Generation(found.tokens, found.text)

    def _generate(self) -> None:
        report, count, offload = self.report, self.request.new_tokens, self.offload
        self.begin("checking the calls of decoding")
        if self.plan.chosen:
            with Decoding(offload, self.layer_check) as decoding, self.recorded(decoding):
                generate(self.loaded, min(count, decoding.steps), decoding.after_step)
            report.time_shares = decoding.shares
        timing = offload.timing() if self.is_timed else contextlib.nullcontext()
        with timing, self.patched(offload if offload.is_needed else None):
            report.after = self._generation("generating with the swaps", True)
        if report.speedup and report.before:
            # The two were timed minutes apart, so the machine must show that it has not changed.
            again = self._generation("timing the model as it is again", False, min(count, _RETIMED))
            report.before = report.before.confirmed_by(again)

    def _list_layers(self) -> None:
        report = self.report
        self.layer_check.finish()
        for place in (swap.layer_id for swap in self.plan.chosen):
            result = self.layer_check.results.get(place.key) or LayerResult(*place.key)
            result.calls = dict(self.call_counts.calls[place])
            result.drift = next((d.median for d in report.drift if d.holds(place.layer)), None)
            report.layers.append(result)
        if report.output:
            report.never_ran = self.call_counts.never_ran(self.plan)

    def _find_fault(self, limit: Distance) -> None:
        report, swaps = self.report, {swap.layer_id.key: swap for swap in self.plan.chosen}

        def attempt(part: list[Swap], words: str) -> Distance:
            self.begin(f"bisecting: {words}")
            with self.patched(self.offload, part), contextlib.suppress(Exception, KernelFault):
                return self.scorer.call(Scorer.distance, trace(self.loaded))
            return Distance(math.inf, math.inf, 0, 0)

        guilty: list[Swap] = []
        if report.output_passed is False:
            guilty, report.bisection = bisect([*swaps.values()], attempt, limit)
        faulty = [(result.layer, result.op) for result in report.layers if result.fault]
        report.at_fault = faulty or [swap.layer_id.key for swap in guilty]
        if report.at_fault:
            self.begin("keeping the inputs of the layer at fault")
            # The call that failed first, or else the first call of the first layer.
            key, args = self.layer_check.first_failing or (report.at_fault[0], None)
            if args := args or self._first_call(swaps[key]):
                text = self.plan.swap_names.get(swaps[key].layer_id, "")
                report.failing_call = pack_failing_call(
                    swaps[key].layer_id, args, self.request.swaps.get(text)
                )

    def _first_call(self, swap: Swap) -> tuple[Any, ...]:
        calls = []

        def keep(site: CallSite, *args: Any) -> Any:
            calls.append(self.offload.downcast(args))
            return site.op.spec.reference(*args)

        with self.patched(keep, [swap]):
            trace(self.loaded)
        return calls[0] if calls else ()
