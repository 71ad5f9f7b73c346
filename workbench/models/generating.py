"""Greedy generation, timed step by step."""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from layerops.dispatch.sites import Around, Site
from workbench.models.loading import Loaded
from workbench.models.report import Generation

_JUDGED_STEPS, _TIMED_STEPS = 2, 6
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
    """A site's `around` for a short generation. Decoding takes other kernels than a prompt does.

    The first steps are judged, and the rest timed by op.
    """

    def __init__(self, plain: Around, judge: Around, is_timed: bool) -> None:
        self._plain, self._judge = plain, judge
        self.count = 1 + _JUDGED_STEPS + _TIMED_STEPS * is_timed
        self._ends: list[float] = []
        self._seconds: Counter[str] = Counter()

    def after_step(self) -> None:
        self._ends.append(time.perf_counter())

    def __call__(self, site: Site, *args: Any) -> Any:
        if 0 < len(self._ends) <= _JUDGED_STEPS:
            return self._judge(site, *args)
        start = time.perf_counter()
        result = self._plain(site, *args)
        if self._ends:
            self._seconds[site.op.spec.name] += time.perf_counter() - start  # type: ignore[assignment]
        return result

    @property
    def shares(self) -> dict[str, float]:
        total = self._ends[-1] - self._ends[min(_JUDGED_STEPS, len(self._ends) - 1)]
        return {op: seconds / total for op, seconds in self._seconds.most_common()}
