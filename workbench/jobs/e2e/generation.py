"""Greedy generation, timed step by step."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

from layerops.dispatch.call_site import CallSite, Hook
from workbench.core.reports.bench import Timing
from workbench.core.reports.model import Generation
from workbench.jobs.bench.clock import Contention, now
from workbench.jobs.e2e.model_loader import Loaded
from workbench.jobs.e2e.offload import Offload

_CHECKED_STEPS, _TIMED_STEPS, _FEWEST_TIMED = 2, 6, 4


def generate(
    loaded: Loaded,
    count: int,
    after_step: Callable[[], None],
    compiled: bool = False,
    **options: Any,
) -> Generation:
    """The rate is of the median decoding step, so neither the prompt nor compiling counts."""
    model, starts, ends = loaded.model, list[float](), list[float]()
    watched, disturbed = list[Contention](), list[bool]()

    def note_step(tokens: torch.Tensor, _: Any) -> torch.Tensor:
        ends.append(now())
        disturbed.append(bool(watched) and watched.pop().has_disturbed())
        after_step()
        watched.append(Contention())
        starts.append(now())
        return tokens.new_zeros(len(tokens), dtype=torch.bool)

    if compiled:  # As in transformers, the prompt runs eagerly.
        eager, fast = model.forward, torch.compile(model.forward, dynamic=True)
        model.forward = wraps(eager)(lambda *a, **k: (fast if ends else eager)(*a, **k))
    try:
        options |= {"do_sample": False, "num_beams": 1, "return_dict_in_generate": False}
        found = model.generate(
            **loaded.inputs,
            max_new_tokens=count,
            stopping_criteria=[note_step],
            disable_compile=True,
            **options,
        )
    finally:
        if compiled:
            del model.forward
    tokens = found[0, loaded.inputs["input_ids"].shape[1] :].tolist()
    text = loaded.tokenizer.decode(tokens) if loaded.tokenizer else " ".join(map(str, tokens))
    steps = [end - start for start, end in zip(starts, ends[1:])]
    if len(steps) < _FEWEST_TIMED:
        return Generation(tokens, text)
    timing = Timing("", tuple(steps[1:]), sum(disturbed[2:]))  # The first may compile.
    rate = None if timing.is_noisy else len(found) / timing.median
    return Generation(tokens, text, rate, timing.spread, timing.is_noisy)


class Decoding(ExitStack):
    """A site's `hook` for one short generation, so that the prompt is read once more at most.

    Decoding takes other kernels than a prompt does, so its first steps are checked. On a real
    device, the next are timed by op.
    """

    def __init__(self, offload: Offload, check: Hook) -> None:
        super().__init__()
        self._offload, self._check, self._ends = offload, check, list[float]()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self.steps = 1 + _CHECKED_STEPS + _TIMED_STEPS * (not offload.device.target.is_fake)

    def after_step(self) -> None:
        if len(self._ends) == _CHECKED_STEPS:
            self.enter_context(self._offload.timing())
        self._ends.append(now())

    def __call__(self, site: CallSite, *args: Any) -> Any:
        if len(self._ends) <= _CHECKED_STEPS:
            return (self._check if self._ends else self._offload)(site, *args)
        start = now()
        result = self._offload(site, *args) if self._offload.is_needed else site.run(*args)
        self._seconds[site.op.spec.name] += now() - start
        return result

    @property
    def shares(self) -> dict[str, float]:
        ranked = sorted(self._seconds.items(), key=lambda item: -item[1])
        return {op: spent / (self._ends[-1] - self._ends[_CHECKED_STEPS]) for op, spent in ranked}
