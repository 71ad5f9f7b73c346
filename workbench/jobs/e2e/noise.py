"""A model's own rounding noise: how far it moves when every op is some other correct kernel."""

import math
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from layerops.dispatch.call_site import CallSite
from layerops.integrations.patch import Patch, Plan
from workbench.core.reports.model import Distance
from workbench.jobs.e2e.drift import Trace, distance, per_token
from workbench.jobs.e2e.offload import Offload, dtype_of, in_dtype
from workbench.numerics.tolerance import as_rows, error_normalizer

RUNS = 3


class _Reordering:
    """A site's `hook`, which stands for some other correct kernel.

    It works in float32, and is off by up to a normalized error of 0.5 before it rounds.
    """

    def __init__(self, offload: Offload, on_device: Container[tuple[str, str]], seed: int) -> None:
        self._offload, self._on_device = offload, on_device
        self._random = torch.Generator().manual_seed(seed)

    def __call__(self, site: CallSite, *given: Any) -> Any:
        spec = site.op.spec
        args = (
            self._offload.downcast(given) if (site.layer, spec.name) in self._on_device else given
        )
        dtype = dtype_of(args)

        def rounded(exact: Tensor) -> Tensor:
            normalizer = error_normalizer(as_rows(exact), None, dtype).view(exact.shape)
            moved = exact + normalizer * (torch.rand(exact.shape, generator=self._random) - 0.5)
            return moved.to(dtype).to(dtype_of(given))

        wide = in_dtype(args, dtype, torch.float32)
        return tree_map_only(Tensor, rounded, (spec.aten or spec.reference)(*wide))


def measure(
    model: Any, plan: Plan, offload: Offload, original: Trace, run: Callable[[], Trace]
) -> tuple[Distance, dict[str, float]]:
    """The worst of a few runs: at the output, and for the median token after each block."""
    on_device = {swap.layer_id.key for swap in plan.chosen}
    distances, medians = [Distance(0, 0, 1, 1)], dict.fromkeys(original.blocks, 0.0)
    for seed in range(RUNS):
        hook = _Reordering(offload, on_device, seed)
        with Patch(model, dict.fromkeys(plan.found.swaps), {}, hook):
            noisy = run()
        if not math.isfinite((found := distance(noisy, original)).kl):
            on_device = set()  # An overflow is not noise. The other runs keep the model's dtype.
            continue
        distances.append(found)
        for name, rows in noisy.blocks.items():
            medians[name] = max(
                medians[name], per_token(rows, original.blocks[name]).median().item()
            )
    worst = max(distances, key=lambda each: each.kl)
    return replace(worst, drift=max(each.drift for each in distances)), medians
