"""A rank that also times the candidate and its peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import layerops
from layerops.collectives.implementations import IMPLEMENTATIONS
from workbench.candidates.capture import PRODUCTION
from workbench.jobs.bench.clock import wall_time
from workbench.jobs.bench.runner import CANDIDATE, COPY
from workbench.jobs.collectives.rank import Rank

IN_PLACE = "_in_place"


def _with_a_copy(x: Tensor, group: Any) -> Tensor:
    dist.all_reduce(total := x.clone(), group=group)
    return total


class TimedRank(Rank):
    def stage(self, source: Tensor, layout: str) -> None:
        """Sets the input that is timed."""
        torch_device = self._device.torch_device
        is_packed = layout == "contiguous"
        self._timed = (
            source.to(torch_device, copy=True) if is_packed else self._place(source, layout).tensor
        )

    def unsupported_reason(self, peer: str) -> str | None:
        ours = IMPLEMENTATIONS.get(peer)
        return ours.unsupported_reason((self._timed, self._group)) if ours else None

    def sample(self, name: str, count: int) -> float:
        """Seconds for one of `count` calls. An untimed one first brings the ranks into step."""
        x, choice = self._timed, name if name in IMPLEMENTATIONS else None
        call: Callable[[], object]
        if name == CANDIDATE:
            call = partial(self._function, x.clone() if self._writes else x, self._group)
            choice = self._choice
        elif name == COPY:
            call = partial(torch.empty_like(x).copy_, x)
        elif name.endswith(IN_PLACE):
            call = partial(dist.all_reduce, x.new_zeros(x.shape), group=self._group)
        else:
            is_ours = choice or name == PRODUCTION
            call = partial(layerops.all_reduce if is_ours else _with_a_copy, x, self._group)
        with self._selecting(choice), torch.no_grad():
            call()
            return wall_time(call, self._device, count)
