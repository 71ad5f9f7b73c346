"""Greedy generation, timed step by step."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from layerops.dispatch.sites import Around, Site
from workbench.models.loading import Loaded
from workbench.models.report import Generation

_FEWEST_TIMED = 4


def generate(
    loaded: Loaded,
    count: int,
    after_step: Callable[[], None],
    compiled: bool = False,
    **options: Any,
) -> Generation:
    """The rate is of the median decoding step, so neither the prompt nor compiling counts."""
    model, ends = loaded.model, list[float]()

    def note_step(tokens: torch.Tensor, _: Any) -> torch.Tensor:
        ends.append(time.perf_counter())
        after_step()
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
    steps = [end - start for start, end in itertools.pairwise(ends)]
    rate = len(found) / statistics.median(steps) if len(steps) >= _FEWEST_TIMED else None
    return Generation(tokens, text, rate)


class Decoding:
    """A site's `around` that judges the first steps of decoding, which takes other kernels."""

    steps = 3

    def __init__(self, plain: Around, judge: Around) -> None:
        self._around, self._judge = plain, judge

    def after_step(self) -> None:
        self._around = self._judge

    def __call__(self, site: Site, *args: Any) -> Any:
        return self._around(site, *args)


class Stopwatch:
    """A site's `around` that times each op, once the prompt has been read."""

    steps = 8

    def __init__(self, crossing: Around | None) -> None:
        self._crossing, self._ends = crossing, list[float]()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def after_step(self) -> None:
        self._ends.append(time.perf_counter())

    def __call__(self, site: Site, *args: Any) -> Any:
        start = time.perf_counter()
        result = self._crossing(site, *args) if self._crossing else site.run(*args)
        if self._ends:
            self._seconds[site.op.spec.name] += time.perf_counter() - start
        return result

    @property
    def shares(self) -> dict[str, float]:
        ranked = sorted(self._seconds.items(), key=lambda item: -item[1])
        return {op: seconds / (self._ends[-1] - self._ends[0]) for op, seconds in ranked}
