"""Runs a candidate, in a fresh process that holds neither the reference nor the comparison."""

import contextlib
import functools
import itertools
import pickle
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerops.dispatch.traits import traits_of
from workbench.candidates import loader
from workbench.candidates.chosen import Chosen
from workbench.candidates.snapshot import Snapshot
from workbench.cases.input_factory import Inputs
from workbench.cases.layouts import CannotAllocate, PlacedInputs, place_inputs, same_bits
from workbench.cases.outputs import Outputs
from workbench.cases.problem import Function, OpProblem, Problem, keywords_of
from workbench.core.case import Case
from workbench.core.errors import CouldNotRun, Declined, KernelFault
from workbench.core.reports.check import CaseResult, Observations
from workbench.core.tracebacks import describe
from workbench.devices.device import Device
from workbench.devices.factory import select
from workbench.fakegpu.context import Debugging
from workbench.jobs.check.kernel_loader import load_kernel, op_problem, require_signature
from workbench.jobs.check.modes import CALLERS
from workbench.numerics.evaluation import evaluate
from workbench.workers.channel import Channel, ParentInput


@dataclass
class CaseAborted(Exception):
    """The case is decided before any value is compared. With no `kind`, it is skipped."""

    kind: str
    detail: str
    program: tuple[int, ...] | None = None
    output: str = ""

    def result(self, case: Case) -> CaseResult:
        if not self.kind:
            return CaseResult(case, "skipped", detail=self.detail)
        return CaseResult(case, "failed", self.kind, self.detail, self.output, program=self.program)

    def __str__(self) -> str:
        return self.detail

    def __reduce__(self) -> tuple[Any, ...]:
        return CaseAborted, (self.kind, self.detail, self.program, self.output)


def skipped(reason: object) -> CaseAborted:
    return CaseAborted("", str(reason))


class Loaded(NamedTuple):
    """What the judge must know of a candidate."""

    weights: dict[str, Tensor]  # Of a module, for a user's own layer.
    keywords: dict[str, float]
    restored: list[str]  # The attributes of modules that were set as the user holds them.
    tf32: bool
    ran_on: str


@contextlib.contextmanager
def poisoning(is_on: bool) -> Iterator[None]:
    """`torch.empty` gives NaN, so an element that is never written shows."""
    torch._C._set_deterministic_algorithms(is_on, warn_only=is_on)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def _plain(tensor: Tensor) -> Tensor:
    """A subclass may compute its values late, or hold none of its own."""
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class Runner:
    problem: Problem

    def __init__(self, device: Device, channel: Channel) -> None:
        self.device, self.channel = device, channel
        self.objects: dict[str, Any] = {}
        self._last: tuple[PlacedInputs, Outputs] | None = None
        select(device)

    def load(
        self, snapshot: Snapshot, op: str | None, exhaustive: bool, debugging: Debugging | None
    ) -> Loaded:
        """`op` is None for a user's own layer, which `adopt` then describes."""
        self.device.start_job(exhaustive, debugging)
        if debugging:
            import pdb

            sys.stdin, sys.breakpointhook = ParentInput(self.channel), pdb.set_trace
        if op:
            self.problem = op_problem(op)
        self.snapshot, ran_on, weights = snapshot, self.device.describe(), {}
        self.function = load_kernel(
            self.problem if op else None, snapshot, self.device, self.channel
        )
        if not op and isinstance(module := self.function, torch.nn.Module):
            named = itertools.chain(module.named_parameters(), module.named_buffers())
            weights = {name: tensor.detach() for name, tensor in named}
        return Loaded(
            weights,
            keywords_of(self.function),
            self.device.observations.attributes,
            traits_of(self.function).tf32,
            ran_on,
        )

    def adopt(self, pickled: bytes, example: Snapshot) -> None:
        """A user's own layer, less its reference, and the example's objects of other classes."""
        loader.offer_modules(example)
        with warnings.catch_warnings(action="ignore"):  # torch warns of its own tree structures.
            self.problem, self.objects = pickle.loads(pickled)

    def bind(self, parameters: str, reference_writes: tuple[str, ...]) -> None:
        """Given the reference's parameters, and those that it overwrites."""
        self.problem.reference_writes = reference_writes
        require_signature(self.problem, self.function, self.snapshot.name, parameters)
        try:
            self.writes = self.problem.declared_writes(self.function)
        except TypeError as error:
            raise CouldNotRun(f"{self.snapshot.name}: {error}") from None

    def observations(self) -> Observations:
        return self.device.observations

    def unsupported_reason(self, inputs: Inputs) -> str | None:
        """Why it declines these inputs, if it does."""
        args, kwargs = self.problem.arguments(inputs.values)
        if self.snapshot.implementation and isinstance(self.problem, OpProblem):
            named = self.problem.op.by_name.get(self.snapshot.name)
            return named.unsupported_reason(args) if named else None
        supports = traits_of(self.function).supports
        return "outside its `supports`" if supports and not supports(*args, **kwargs) else None

    @property
    def _written(self) -> tuple[str, ...]:
        return (*self.writes, *self.problem.reference_writes)

    def place(self, case: Case, inputs: Inputs) -> PlacedInputs:
        try:
            inputs = inputs.replaced(self.objects)
            return place_inputs(inputs, case.layout, self.device.torch_device, self._written)
        except CannotAllocate as reason:
            raise skipped(reason) from None

    def call(
        self,
        case: Case,
        inputs: Inputs,
        backward: bool,
        around: AbstractContextManager[object] | None,
        poison: bool,
    ) -> tuple[Outputs, int]:
        """Its outputs, and how many configurations its autotuners have shown."""
        self._last = None
        try:
            outputs = self._run(case, placed := self.place(case, inputs), backward, around, poison)
        finally:
            if case.layout == "far_apart":  # Its rows span gigabytes.
                self.device.release_memory()
        self._last = (placed, outputs) if case.calls > 1 else None
        return outputs, self.device.context.config_count

    def call_again(self, case: Case, inputs: Inputs, backward: bool) -> Outputs:
        """New values in the last call's buffers, as a server's next step brings."""
        assert self._last
        placed, outputs = self._last
        buffers = {part.tensor.untyped_storage().data_ptr() for part in placed.parts.values()}
        earlier = {
            n: t for n, t in outputs.items() if t.untyped_storage().data_ptr() not in buffers
        }
        kept = {name: output.clone() for name, output in earlier.items()}
        placed.refill(inputs)
        outputs = self._run(case, placed, backward, None, True)
        for name, output in earlier.items():
            if not same_bits(output, kept[name]):
                detail = f"a later call overwrote the {name} that an earlier one had returned"
                raise CaseAborted("reused_output", detail, output=name)
        return outputs

    def _caller(self, mode: str) -> Function | None:
        if mode not in CALLERS or not isinstance(self.function, Chosen):
            return CALLERS.get(mode)
        return functools.partial(self.function.through, CALLERS[mode])

    def evaluate(
        self, function: Function, inputs: Inputs, backward: bool = False, mode: str = "eager"
    ) -> Outputs:
        if unsupported_reason := self.unsupported_reason(inputs):
            raise Declined(unsupported_reason)
        found = evaluate(self.problem, function, inputs, self.writes, backward, self._caller(mode))
        return {name: _plain(output) for name, output in found.items()}

    def _run(
        self,
        case: Case,
        placed: PlacedInputs,
        backward: bool,
        around: AbstractContextManager[object] | None,
        poison: bool,
    ) -> Outputs:
        device = self.device
        device.context.config = case.config
        poison = poison and case.layout != "far_apart" and case.mode == "eager"
        audit = device.auditing() if case.mode == "eager" else nullcontext()
        try:
            with poisoning(poison), device.running(), audit, around or nullcontext():
                outputs = self.evaluate(self.function, placed.inputs, backward, case.mode)
        except Declined as reason:
            raise skipped(reason) from None
        except KernelFault as fault:
            raise CaseAborted(fault.kind, str(fault), fault.program) from None
        except (SystemExit, KeyboardInterrupt) as error:
            raise CaseAborted(
                "exited", f"it tried to exit the process: {describe(error)}"
            ) from None
        except Exception as error:
            device.refuse_if_at_fault(error)
            if not device.is_healthy():
                self.channel.needs_restart = True
                raise CaseAborted("illegal_access", describe(error)) from None
            raise CaseAborted("raised", describe(error)) from None
        for name, part in placed.parts.items():
            if damage := part.damage(name in self._written):
                kind = "out_of_bounds" if damage == "wrote outside" else "changed_input"
                raise CaseAborted(kind, f"it {damage} its input, {name}")
        for name, output in outputs.items():
            if output.ndim and not device.holds(output):
                raise CaseAborted("wrong_device", f"{name} is not on the device", output=name)
        return outputs
