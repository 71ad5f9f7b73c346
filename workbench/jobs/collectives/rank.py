"""One rank: joins the group, loads the candidate, and calls it as a case says."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import layerops
from layerops.collectives.implementations import IMPLEMENTATIONS
from layerops.dispatch.traits import traits_of, written_positions
from workbench.candidates.capture import PRODUCTION
from workbench.candidates.snapshot import Snapshot
from workbench.cases.layouts import CannotAllocate, GuardedTensor, same_bits
from workbench.cases.problem import Function, signature_of
from workbench.core.errors import CouldNotRun, Declined, KernelFault
from workbench.devices.device import Device
from workbench.jobs.check.kernel_loader import load_kernel
from workbench.jobs.check.runner import poisoning
from workbench.jobs.collectives.delay_injection import line_by_line
from workbench.workers.channel import Channel


@dataclass(frozen=True)
class Setup:
    rank: int
    size: int
    threads: int
    folder: Path  # For the ranks to meet in, and to leave their stacks in.

    @property
    def stack_file(self) -> Path:
        return self.folder / f"stack{self.rank}"


class Rank:
    def __init__(self, setup: Setup, device: Device, channel: Channel) -> None:
        self._setup, self._device, self._channel = setup, device, channel

    def join(self) -> None:
        setup = self._setup
        torch.set_num_threads(setup.threads)
        if hasattr(os, "SCHED_BATCH"):
            # Otherwise Gloo's threads preempt one another, and it takes many times longer.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store = dist.FileStore(str(setup.folder / "store"), setup.size)
        backend = "gloo" if self._device.kind == "cpu" else "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, store=store, rank=setup.rank, world_size=setup.size)
        self._group: Any = dist.group.WORLD

    def load(self, snapshot: Snapshot) -> None:
        self._function: Function = layerops.all_reduce
        self._choice = None
        if not snapshot.implementation:
            self._function = load_kernel(None, snapshot, self._device, self._channel)
        elif snapshot.name != PRODUCTION:
            self._choice = snapshot.name
        try:
            if signature := signature_of(self._function):
                signature.bind("x", "group")
            self._writes = bool(written_positions(self._function, 1))
        except TypeError as error:
            raise CouldNotRun(f"{snapshot.name} must take (x, group): {error}") from None

    def _selecting(self, choice: str | None) -> AbstractContextManager[None]:
        return layerops.use(all_reduce=choice) if choice else nullcontext()

    def _place(self, source: Tensor, layout: str) -> GuardedTensor:
        try:
            # Ranks need not agree on a layout, and in a `mixed` case they do not.
            own = (
                ("contiguous", "transposed")[self._setup.rank % 2] if layout == "mixed" else layout
            )
            placed = GuardedTensor(source, own, 0, self._device.torch_device)
        except CannotAllocate as reason:
            raise Declined(str(reason)) from None
        supports = traits_of(self._function).supports
        if self._choice:
            chosen = IMPLEMENTATIONS[self._choice]
            unsupported_reason = chosen.unsupported_reason((placed.tensor, self._group))
        elif not supports or supports(placed.tensor, self._group):
            unsupported_reason = None
        else:
            unsupported_reason = "outside its `supports`"
        if any(unsupported_reasons := self._gathered(unsupported_reason)):
            raise Declined(next(filter(None, unsupported_reasons)))
        return placed

    def _gathered(self, unsupported_reason: str | None) -> list[str | None]:
        """If one rank declines a case, all must."""
        found = [unsupported_reason] * self._setup.size
        if traits_of(self._function).supports:
            dist.all_gather_object(found, unsupported_reason)
        return found

    def call(
        self, sources: list[Tensor], layout: str, calls: int, is_slowed: bool, is_spaced: bool
    ) -> list[Tensor]:
        """Each call's output. The sources take turns in one buffer, as a server's steps do."""
        placed, outputs = self._place(sources[0], layout), []
        with poisoning(layout != "far_apart"), self._selecting(self._choice):
            for turn in range(calls):
                if turn:
                    placed.fill(sources[turn % len(sources)])
                if is_spaced:
                    dist.barrier()
                output = self._call_once(placed.tensor, is_slowed)
                outputs.append((output, output.clone()))
                self._channel.still_working()
        self._device.synchronize()
        if damage := placed.damage(self._writes):
            kind = "out_of_bounds" if damage == "wrote outside" else "changed_input"
            raise KernelFault(kind, f"it {damage} its input, x")
        if not all(same_bits(output, kept) for output, kept in outputs):
            raise KernelFault("reused_output", "an output changed after its call had returned")
        return _without_repeats([kept.cpu() for _, kept in outputs], len(sources))

    def _call_once(self, x: Tensor, is_slowed: bool) -> Tensor:
        try:
            with torch.no_grad(), line_by_line() if is_slowed else nullcontext():
                result = self._function(x, self._group)
        except Exception as error:
            self._device.refuse_if_at_fault(error)
            raise
        if self._writes and (result is None or result is x):
            return x.clone()
        if not isinstance(result, Tensor):
            hint = "; a kernel that works in place declares `mutates`" * (result is None)
            raise KernelFault("wrong_outputs", f"it gives {type(result).__name__}{hint}")
        if not self._device.holds(result):
            raise KernelFault("wrong_device", "its output is not on the device")
        return result


def _without_repeats(outputs: list[Tensor], period: int) -> list[Tensor]:
    """An output that equals the last for the same input becomes that object, which is sent once."""
    for turn in range(period, len(outputs)):
        if same_bits(outputs[turn], outputs[turn - period]):
            outputs[turn] = outputs[turn - period]
    return outputs
