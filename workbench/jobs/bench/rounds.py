"""Takes samples of several calls in interleaved rounds, so that a slow moment hits them alike."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from workbench.core.reports.bench import Timing

_FEWEST_ROUNDS, _MOST_ROUNDS, _ROUNDS_WHEN_FAR_BEHIND = 7, 41, 3
_SLOW_SECONDS = 0.02
_MOST_TRIES = 3
_PATIENCE = 3  # How many times its usual length a noisy measurement goes on for.
_LEAST_PATIENCE_SECONDS = 3.0


class Sample(NamedTuple):
    seconds: float
    is_disturbed: bool = False  # Its threads had to wait for a core.


def _undisturbed(take: Callable[[], Sample], tries: int) -> Sample:
    while (sample := take()).is_disturbed and (tries := tries - 1):
        pass
    return sample


def interleave(
    samplers: Mapping[str, Callable[[], Sample]], estimates: Mapping[str, float], seconds: float
) -> dict[str, Timing]:
    # One that is slow, and far behind three others, needs no more rounds to show it.
    far_behind = max(_SLOW_SECONDS, 3 * sorted(estimates.values())[:3][-1])
    names, start = list(samplers), time.monotonic()
    samples: dict[str, list[float]] = {name: [] for name in names}
    disturbed = Counter[str]()

    def timing(name: str) -> Timing:
        return Timing(name, tuple(samples[name]), disturbed[name])

    deadline = math.inf
    for turn in range(_MOST_ROUNDS):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            is_early = turn < _ROUNDS_WHEN_FAR_BEHIND
            if is_early or estimates[name] < far_behind or timing(name).is_noisy:
                # On a machine that stays busy, trying again would only take longer.
                tries = _MOST_TRIES if is_early or not timing(name).is_disturbed else 1
                sample = _undisturbed(samplers[name], tries)
                samples[name].append(sample.seconds)
                disturbed[name] += sample.is_disturbed
        if turn + 1 >= _FEWEST_ROUNDS and (spent := time.monotonic() - start) > seconds:
            deadline = min(deadline, max(_PATIENCE * spent, _LEAST_PATIENCE_SECONDS))
            # More samples pin down a median, but do not help on a machine that stays busy.
            can_settle = (t.is_noisy and not t.is_disturbed for t in map(timing, names))
            if spent > deadline or not any(can_settle):
                break
    return {name: timing(name) for name in names}
