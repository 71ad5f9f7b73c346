"""Runs a candidate, in a fresh process that holds neither the reference nor the comparison."""

import contextlib
import functools
import itertools
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerops.dispatch.traits import traits_of
from workbench.candidates import loader
from workbench.candidates.chosen import Chosen
from workbench.candidates.snapshot import Snapshot
from workbench.cases.input_factory import Inputs
from workbench.cases.layouts import (
    CannotAllocate,
    PlacedInputs,
    place_inputs,
    same_bits,
    same_outputs,
)
from workbench.cases.outputs import Outputs
from workbench.cases.problem import Function, OpProblem, Problem, keywords_of
from workbench.core.case import Case
from workbench.core.errors import CouldNotRun, Declined, KernelFault
from workbench.core.reports.check import Observations
from workbench.core.tracebacks import describe
from workbench.devices.device import Device
from workbench.devices.factory import select
from workbench.fakegpu.context import Debugging
from workbench.jobs.check.kernel_loader import load_kernel, op_problem, require_signature
from workbench.jobs.check.modes import CALLERS
from workbench.numerics.evaluation import evaluate
from workbench.workers.channel import Channel, ParentInput


class CallOptions(NamedTuple):
    backward: bool = False
    around: Callable[[], AbstractContextManager[object]] | None = None  # Surrounds each call.
    poison: bool = True


class Loaded(NamedTuple):
    """What the worker must know of a candidate."""

    weights: dict[str, Tensor]  # Of a module, for a user's own layer.
    keywords: dict[str, float]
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
        return Loaded(weights, keywords_of(self.function), traits_of(self.function).tf32, ran_on)

    def adopt(self, pickled: bytes, example: Snapshot) -> None:
        """A user's own layer, less its reference, and the example's objects of other classes."""
        loader.make_importable(example)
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
            raise Declined(str(reason)) from None

    def call(
        self, case: Case, turns: Sequence[Inputs], options: CallOptions
    ) -> tuple[list[Outputs], int]:
        """Each call's outputs, and how many configurations its autotuners have shown."""
        try:
            if case.calls == 1:
                outputs = [self._run(case, self.place(case, turns[0]), options)]
            else:
                outputs = self._run_in_turn(case, turns, options)
        finally:
            if case.layout == "far_apart":  # Its rows span gigabytes.
                self.device.release_memory()
        return outputs, self.device.context.config_count

    def _run_in_turn(
        self, case: Case, turns: Sequence[Inputs], options: CallOptions
    ) -> list[Outputs]:
        """The inputs take turns in the same buffers, as a server's steps do."""
        placed, returned, copies = self.place(case, turns[0]), [], list[Outputs]()
        for call in range(case.calls):
            if call:
                placed.refill(turns[call % len(turns)])
            returned.append(self._run(case, placed, options))
            copies.append({name: output.clone() for name, output in returned[-1].items()})
            self.channel.still_working()
        buffers = {part.tensor.untyped_storage().data_ptr() for part in placed.parts.values()}
        for call, (outputs, kept) in enumerate(zip(returned, copies)):
            for name, output in outputs.items():
                is_an_input = output.untyped_storage().data_ptr() in buffers
                if not (is_an_input or same_bits(output, kept[name])):
                    raise KernelFault(
                        "reused_output", f"the {name} changed after its call had returned"
                    )
            # A result that repeats the last one for its inputs is then sent, and compared, once.
            if call >= len(turns) and same_outputs(kept, earlier := copies[call - len(turns)]):
                copies[call] = earlier
        return copies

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

    @contextlib.contextmanager
    def running_candidate(self) -> Iterator[None]:
        """An error that the candidate is to blame for becomes a KernelFault."""
        try:
            with self.device.running():
                yield
        except (SystemExit, KeyboardInterrupt) as error:
            raise KernelFault(
                "exited", f"it tried to exit the process: {describe(error)}"
            ) from None
        except Exception as error:
            self.device.refuse_if_at_fault(error)
            if not self.device.is_healthy():
                self.channel.needs_restart = True
                raise KernelFault("illegal_access", describe(error)) from None
            raise KernelFault("raised", describe(error)) from None

    def _run(self, case: Case, placed: PlacedInputs, options: CallOptions) -> Outputs:
        device, is_eager = self.device, case.mode == "eager"
        device.context.config = case.config
        with (
            poisoning(options.poison and case.layout != "far_apart" and is_eager),
            self.running_candidate(),
            device.auditing() if is_eager else nullcontext(),
            (options.around or nullcontext)(),
        ):
            outputs = self.evaluate(self.function, placed.inputs, options.backward, case.mode)
        for name, part in placed.parts.items():
            part.require_intact(name, name in self._written)
        for name, output in outputs.items():
            if output.ndim and not device.holds(output):
                raise KernelFault("wrong_device", f"{name} is not on the device")
        return outputs
