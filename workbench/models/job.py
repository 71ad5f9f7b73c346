"""A whole-model comparison, as the worker runs it."""

import contextlib
import gc
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import layerops
from layerops.dispatch.sites import Around, Site
from layerops.integrations.patching import Patch, Plan
from layerops.integrations.selection import Place
from layerops.integrations.transformers.finding import Swap
from workbench.candidates.freezing import PRODUCTION, freeze_value
from workbench.candidates.loading import forget_user_code
from workbench.cases.recipe import dtype_name
from workbench.checking.request import Layer
from workbench.checking.subject import Chosen, load_candidate, op_problem, require_signature
from workbench.devices.device import VERSIONS, Device
from workbench.errors import CouldNotRun, KernelFault, UsageError
from workbench.models.bisecting import bisect
from workbench.models.crossing import Crossing
from workbench.models.drifting import Reordering, Trace, distance, per_token, trace
from workbench.models.generating import Decoding, Stopwatch, generate
from workbench.models.judging import Judge
from workbench.models.loading import load_model
from workbench.models.report import (
    Distance,
    Drift,
    Generation,
    Handover,
    LayerResult,
    ModelReport,
    Progress,
)
from workbench.models.request import ModelRequest
from workbench.tracebacks import describe
from workbench.workers.channel import Channel

_NOISY_RUNS = 3


def run(request: ModelRequest, device: Device, channel: Channel) -> ModelReport:
    if not device.has_values:
        raise UsageError(f"{device.target.name} has no values to compare; use another target")
    device.start_job()
    forget_user_code()
    try:
        with torch.no_grad():
            return _Comparison(request, device, channel).run()
    finally:
        if not request.enforce_eager:
            torch.compiler.reset()  # Its graphs would keep the model alive.
        gc.collect()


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


class _Comparison:
    def __init__(self, request: ModelRequest, device: Device, channel: Channel) -> None:
        self.request, self.device, self.channel = request, device, channel
        self.done, self.planned = 0, 3 + _NOISY_RUNS + 3 * bool(request.new_tokens)
        self.begin(f"loading {request.name}")
        with _patiently(channel):
            self.loaded = load_model(request)
        self.model = self.loaded.model
        self.crossing = Crossing(device, channel, self.model.dtype)
        self.plan = self._plan()
        self.judge, self.is_timed = Judge(self.crossing), not device.target.is_fake
        self.calls: Counter[tuple[str, str, str]] = Counter()
        self.have_run: set[Place] = set()
        self.report = ModelReport(
            request.name,
            device.target.name,
            not request.enforce_eager,
            device.describe(),
            dtype_name(self.model.dtype),
            dtype_name(self.crossing.dtype),
            left=self.plan.found.left,
            versions=VERSIONS | {"transformers": version("transformers")},
        )

    def begin(self, doing: str) -> None:
        self.planned = max(self.planned, self.done + 1)
        self.channel.begin(doing)
        self.channel.emit(Progress(doing, self.done, self.planned))
        self.done += 1

    def _plan(self) -> Plan:
        choices: dict[str, Any] = {}
        for text, snapshot in self.request.swaps.items():
            if snapshot.implementation:
                choices[text] = None if snapshot.name == PRODUCTION else snapshot.name
                continue
            function, settings = load_candidate(None, snapshot, self.device, self.channel)
            if isinstance(function, torch.nn.Module):
                function.to(self.device.place)
            choices[text], self.crossing.settings[id(function)] = function, settings
        try:
            plan = Plan(self.model, self.request.selection, choices)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if not plan.found.swaps:
            raise CouldNotRun(f"no layer of {self.request.name} computes one of our ops")
        for op, text in {(place.op, text) for place, text in plan.swap_names.items()}:
            if callable(choices[text]):
                require_signature(op_problem(op), choices[text], self.request.swaps[text].name)
        return plan

    def patched(self, around: Around | None, swaps: Iterable[Swap] | None = None) -> Patch:
        chosen = self.plan.chosen
        if not self.request.enforce_eager and swaps is None:
            gc.collect()  # Frees the keys of earlier sites, so that torch's cache knows the graph.
        return Patch(
            self.model, chosen if swaps is None else {s: chosen[s] for s in swaps}, {}, around
        )

    @contextlib.contextmanager
    def recorded(self, around: Around) -> Iterator[None]:
        with self.patched(around) as patch:
            try:
                yield
            finally:
                self.calls += patch.calls
                self.have_run |= set(filter(patch.has_run, patch.sites))

    def forward(self, doing: str, forward: Callable[..., Any] | None = None) -> Trace:
        self.begin(doing)
        self.report.forward_passes += 1
        return trace(self.loaded, forward)

    def run(self) -> ModelReport:
        report = self.report
        try:
            original = self.forward("running the model as it is")
        except Exception as error:
            raise CouldNotRun(f"the unpatched model does not run: {describe(error)}") from None
        if original.logits.isnan().any():
            raise CouldNotRun(f"the unpatched model gives NaN in {report.dtype}; try another dtype")
        report.positions = len(original.logits)
        report.noise, noise_by_block = self._noise(original)
        self.channel.emit(report)
        try:
            self._compare(original, noise_by_block)
            if self.request.new_tokens:
                self._generate()
        except (Exception, SystemExit, KernelFault) as error:
            if not (self.plan.chosen or self.calls):
                raise CouldNotRun(
                    f"it does not run even with no op swapped: {describe(error)}"
                ) from None
            if not any(result.fault for result in self.judge.results.values()):
                report.failure = f"the patched model raises {describe(error)}"
        self._list_layers()
        self.channel.emit(report)
        if report.status == "failed" and not self.channel.is_spoiled:
            self._find_fault(original, report.noise)
        return report

    def _noise(self, original: Trace) -> tuple[Distance, dict[str, float]]:
        """The furthest that sound kernels in every layer take it. An overflow is not noise."""
        on_device = {(swap.place.layer, swap.place.op) for swap in self.plan.chosen}
        distances, medians = [Distance(0, 0, 1, 1)], dict.fromkeys(original.blocks, 0.0)
        for seed in range(_NOISY_RUNS):
            around = Reordering(self.crossing, on_device, seed)
            with Patch(self.model, dict.fromkeys(self.plan.found.swaps), {}, around):
                noisy = self.forward("measuring its rounding noise")
            if not math.isfinite((found := distance(noisy, original)).kl):
                on_device = set()  # The rest stay in the model's own dtype.
            else:
                distances.append(found)
                for name, rows in noisy.blocks.items():
                    medians[name] = max(
                        medians[name], per_token(rows, original.blocks[name]).median().item()
                    )
        worst = max(distances, key=lambda each: each.kl)
        return replace(worst, drift=max(each.drift for each in distances)), medians

    def _compare(self, original: Trace, noise: dict[str, float]) -> None:
        with self.recorded(self.judge):
            if self.request.enforce_eager:
                patched = self.forward("judging each swapped call")
            else:
                compiled = torch.compile(self.model, dynamic=False)
                patched = self.forward("compiling, and judging each swapped call", compiled)
        self.report.output = distance(patched, original)
        for name, rows in patched.blocks.items():
            drift = per_token(rows, original.blocks[name])
            self.report.drift.append(
                Drift(name, drift.tolist(), drift.median().item(), noise[name])
            )

    def _generate(self) -> None:
        report, count, crossing = self.report, self.request.new_tokens, self.crossing
        compiles, has_candidates = not self.request.enforce_eager, bool(crossing.settings)

        def generation(doing: str, compiled: bool, is_candidate: bool = False) -> Generation:
            self.begin(doing + ", compiled" * compiled)
            # Compiling may take longer than a candidate's call is given.
            step = partial(self.channel.begin, doing, None, is_candidate and not compiled)
            found = generate(self.loaded, count, step, compiled)
            return found if self.is_timed else replace(found, tokens_per_second=None)

        self.begin("judging the calls of decoding")
        if self.plan.chosen:
            decoding = Decoding(crossing, self.judge)
            with self.recorded(decoding):
                generate(self.loaded, min(count, decoding.steps), decoding.after_step)
        report.before = generation("generating with the model as it is", compiles and self.is_timed)
        with crossing.timing() if self.is_timed else contextlib.nullcontext():
            with self.patched(crossing if crossing.is_needed else None):
                report.after = generation("generating with the swaps", compiles, has_candidates)
            if self.is_timed and self.plan.chosen:
                stopwatch = Stopwatch(crossing if crossing.is_needed else None)
                with self.patched(stopwatch):
                    generate(self.loaded, min(count, stopwatch.steps), stopwatch.after_step)
                report.time_shares = stopwatch.shares

    def _list_layers(self) -> None:
        report, plan = self.report, self.plan
        self.judge.finish()
        for place in (swap.place for swap in plan.chosen):
            key = place.layer, place.op
            report.layers.append(result := self.judge.results.get(key) or LayerResult(*key))
            result.calls = {
                name: count for (*at, name), count in self.calls.items() if (*at,) == key
            }
            inside = (d.median for d in report.drift if f"{place.layer}.".startswith(f"{d.block}."))
            result.drift = next(inside, None)
        if not report.output:
            return
        asked_for = plan.asked_for or (
            {"all": [s.place for s in plan.chosen]} if plan.chosen else {}
        )
        for text, places in asked_for.items():
            if self.have_run.isdisjoint(places):
                report.never_ran[text] = _why_not(
                    [
                        r
                        for r in report.layers
                        if any((p.layer, p.op) == (r.layer, r.op) for p in places)
                    ]
                )

    def _find_fault(self, original: Trace, noise: Distance) -> None:
        report, swaps = self.report, list(self.plan.chosen)
        faulty = [(result.layer, result.op) for result in report.layers if result.fault]

        def attempt(part: list[Swap], words: str) -> Distance:
            self.begin(f"bisecting: {words}")
            with self.patched(self.crossing, part), contextlib.suppress(Exception, KernelFault):
                return distance(trace(self.loaded), original)
            return Distance(math.inf, math.inf, 0, 0)

        guilty: list[Swap] = []
        if report.output_passed is False:
            guilty, report.bisection = bisect(swaps, attempt, noise)
        report.at_fault = faulty or [(swap.place.layer, swap.place.op) for swap in guilty]
        if report.at_fault:
            self.begin("keeping the inputs of the layer at fault")
            report.handover = self._handover(
                next(s for s in swaps if (s.place.layer, s.place.op) == report.at_fault[0])
            )

    def _handover(self, swap: Swap) -> Handover | None:
        """The call that failed, or else the layer's first."""
        place, args = swap.place, self.judge.first_failing.get((swap.place.layer, swap.place.op))

        def keep(site: Site, *given: Any) -> Any:
            nonlocal args
            args = args or self.crossing.narrowed(given)
            return site.op.spec.reference(*given)

        if args is None:
            with self.patched(keep, [swap]):
                trace(self.loaded)
        if args is None:
            return None
        example = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), args)
        reference = freeze_value(op_problem(place.op).reference, place.op)
        candidate = self.request.swaps.get(self.plan.swap_names.get(place, ""))
        if candidate is None or candidate.implementation:
            name = self.plan.chosen[swap]
            function = (
                Chosen(place.op, name) if isinstance(name, str) else getattr(layerops, place.op)
            )
            candidate = freeze_value(function, str(name or PRODUCTION))
        layer = Layer(place.op, reference, freeze_value((example, {}), "the example"))
        return Handover(place.layer, layer, candidate)


def _why_not(results: list[LayerResult]) -> str:
    if not results:
        return "no selected layer of this model computes it"
    names = dict.fromkeys(name for result in results for name in result.calls)
    return f"every call went to {', '.join(names)}" if names else "its layers were never called"
