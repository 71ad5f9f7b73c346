"""One rank: a runner whose candidate takes this rank's input, and the process group."""

import contextlib
import contextvars
import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import layerops
from layerops.collectives.implementations import IMPLEMENTATIONS
from layerops.dispatch.traits import written_positions
from workbench.candidates.capture import PRODUCTION
from workbench.candidates.chosen import Chosen
from workbench.candidates.snapshot import Snapshot
from workbench.cases.input_factory import Inputs
from workbench.cases.problem import Arguments, Function
from workbench.jobs.bench.runner import CANDIDATE, COPY, TimedRunner
from workbench.jobs.check.kernel_loader import load_kernel
from workbench.jobs.collectives.problem import AllReduceProblem

IN_PLACE = "_in_place"


class _OneRank(AllReduceProblem):
    def arguments(self, values: Mapping[str, Any]) -> Arguments:
        return (values["x"], dist.group.WORLD), {}

    def declared_writes(self, function: Function) -> tuple[str, ...]:
        return ("x",) * len(written_positions(function, 1))


def _with_a_copy(x: Tensor, group: Any) -> Tensor:
    dist.all_reduce(total := x.clone(), group=group)
    return total


class Rank(TimedRunner):
    shares_cores = True
    _supported: Inputs | None = None

    def join(self, rank: int, size: int, threads: int, store: str) -> None:
        torch.set_num_threads(threads)
        if hasattr(os, "SCHED_BATCH"):
            # Otherwise Gloo's threads preempt one another, and it takes many times longer.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        backend = "gloo" if self.device.kind == "cpu" else "cpu:gloo,cuda:nccl"
        files = dist.FileStore(store, size)
        dist.init_process_group(backend, store=files, rank=rank, world_size=size)
        self.problem = _OneRank(size)

    def load_collective(self, snapshot: Snapshot) -> None:
        self.snapshot, self.function = snapshot, layerops.all_reduce
        if not snapshot.implementation:
            self.function = load_kernel(None, snapshot, self.device, self.channel)
        elif snapshot.name != PRODUCTION:
            self.function = Chosen(self.problem.name, snapshot.name)
        self.bind("x, group", ())

    def _unsupported_by(self, name: str, inputs: Inputs) -> str | None:
        ours = IMPLEMENTATIONS.get(name)
        return ours.unsupported_reason(self.problem.arguments(inputs.values)[0]) if ours else None

    def unsupported_reason(self, inputs: Inputs) -> str | None:
        """If one rank declines a case, all must. Asking at each call would act as a barrier."""
        if self.snapshot.implementation:
            return self._unsupported_by(self.snapshot.name, inputs)
        if inputs is self._supported:
            return None
        self._supported, reasons = inputs, [None] * dist.get_world_size()
        dist.all_gather_object(reasons, super().unsupported_reason(inputs))
        return next(filter(None, reasons), None)

    def add_call(self, name: str) -> str | None:
        """Adds the candidate, a peer or the copy to what is timed, or says why it cannot."""
        x, chosen = self._inputs.values["x"], name
        if name == CANDIDATE and self.snapshot.implementation:
            chosen = self.snapshot.name
        if chosen == CANDIDATE:
            self._calls[name] = self._call_of(self.function, self.writes)
        elif chosen in IMPLEMENTATIONS:
            with layerops.use(all_reduce=chosen):  # Outside the clock.
                selection = contextvars.copy_context()
            self._calls[name] = partial(selection.run, self._call_of(layerops.all_reduce))
        elif name == COPY:
            self._calls[name] = partial(torch.empty_like(x).copy_, x)
        elif name.endswith(IN_PLACE):
            self._calls[name] = partial(dist.all_reduce, x.new_zeros(x.shape))
        else:
            function = layerops.all_reduce if chosen == PRODUCTION else _with_a_copy
            self._calls[name] = self._call_of(function)
        return self._unsupported_by(chosen, self._inputs)
