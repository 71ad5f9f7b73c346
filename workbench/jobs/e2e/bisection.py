"""Finds the fewest swapped layers that still move the output past the noise."""

from collections.abc import Callable, Sequence

from layerops.integrations.transformers.discovery import Swap
from workbench.core.reports.model import Distance, Step

MOST_STEPS = 40


def _described(swaps: Sequence[Swap]) -> str:
    ops = {swap.layer_id.op for swap in swaps}
    first, last = swaps[0].layer_id.layer, swaps[-1].layer_id.layer
    what = "all ops" if len(ops) > 1 else ops.pop()
    return f"{what} in {first}" + (f" to {last}" if len(swaps) > 1 else "")


def _parts(swaps: list[Swap]) -> list[list[Swap]]:
    """By op while there are several, and then by halves."""
    if len(ops := dict.fromkeys(swap.layer_id.op for swap in swaps)) > 1:
        return [[swap for swap in swaps if swap.layer_id.op == op] for op in ops]
    return [swaps[: len(swaps) // 2], swaps[len(swaps) // 2 :]] if len(swaps) > 1 else []


def bisect(
    swaps: list[Swap], attempt: Callable[[list[Swap], str], Distance], noise: Distance
) -> tuple[list[Swap], list[Step]]:
    """Those at fault, and the runs that showed it. Layers that fail only together stay together."""
    steps: list[Step] = []

    def fails(part: list[Swap]) -> bool:
        found = attempt(part, words := _described(part))
        steps.append(Step(words, len(part), found.kl, found.is_within(noise)))
        return not steps[-1].passed

    def narrowed(failing: list[Swap]) -> list[Swap]:
        parts = _parts(failing)
        if len(steps) + len(parts) > MOST_STEPS:
            return failing
        guilty = [part for part in parts if fails(part)]
        return [swap for part in guilty for swap in narrowed(part)] or failing

    return narrowed(swaps) if swaps and fails(swaps) else [], steps
