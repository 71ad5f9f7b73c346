"""The problem and the candidate that a request names, rebuilt inside the worker."""

import contextlib
import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

import layerops
from layerops.dispatch.limits import limits_of
from layerops.dispatch.registry import find
from workbench.candidates.freezing import PRODUCTION
from workbench.candidates.loading import forget_user_code, load
from workbench.candidates.snapshot import Snapshot
from workbench.cases.example import ExampleProblem
from workbench.cases.maker import Inputs
from workbench.cases.problem import Arguments, Function, OpProblem, Problem, signature_of
from workbench.checking.expectations import study_reference
from workbench.checking.modes import CALLERS
from workbench.checking.request import Layer, as_arguments
from workbench.checking.torch_settings import OwnSettings
from workbench.devices.device import Device
from workbench.errors import CouldNotRun, UsageError
from workbench.tracebacks import describe
from workbench.workers.channel import Channel


@dataclass
class Subject:
    problem: Problem
    snapshot: Snapshot
    function: Function
    device: Device
    settings: OwnSettings
    writes: tuple[str, ...]

    @contextlib.contextmanager
    def running(self, poison: bool = False) -> Iterator[None]:
        with self.settings.applied(poison), self.device.running():
            yield

    def caller(self, mode: str) -> Function | None:
        if mode not in CALLERS or not isinstance(self.function, Chosen):
            return CALLERS.get(mode)
        return functools.partial(self.function.through, CALLERS[mode])

    def obstacle(self, inputs: Inputs) -> str | None:
        """Why it declines these inputs, if it does."""
        args, kwargs = self.problem.arguments(inputs.values)
        if self.snapshot.implementation and isinstance(self.problem, OpProblem):
            return self.problem.op.obstacle(self.snapshot.name, args)
        supports = limits_of(self.function).supports
        return "outside its `supports`" if supports and not supports(*args, **kwargs) else None


@dataclass
class Chosen:
    """An op's public function, with one implementation selected."""

    op: str
    name: str

    def __call__(self, *args: Any) -> Any:
        return self.through(operator.call, self, *args)

    def through(self, caller: Function, _: Function, *args: Any) -> Any:
        """The selection stays outside whatever `caller` traces."""
        with layerops.use(**{self.op: self.name}):
            return caller(getattr(layerops, self.op), *args)


def implementation(problem: Problem | None, name: str, is_direct: bool = False) -> Function:
    if not isinstance(problem, OpProblem):
        raise UsageError(f"{name!r} is no cell's kernel; give a callable or 'file.py:function'")
    public = getattr(layerops, problem.name)
    if name == PRODUCTION:
        return public
    try:
        problem.op.require(name)
    except ValueError as error:
        raise UsageError(f"{error}, and a file's function is given as 'file.py:function'") from None

    return problem.op.implementation(name) or public if is_direct else Chosen(problem.name, name)


def require_signature(problem: Problem, function: Function, name: str) -> None:
    if not (signature := signature_of(function)):
        return
    args, kwargs = problem.arguments(defaultdict(object))
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        wanted = signature_of(problem.reference) or inspect.Signature()
        raise CouldNotRun(
            f"{name}({', '.join(signature.parameters)}) has the wrong signature: {error}; "
            f"it must take ({', '.join(wanted.parameters)})"
        ) from None


def op_problem(name: str) -> OpProblem:
    try:
        return OpProblem(find(name))
    except ValueError as error:
        raise UsageError(str(error)) from None


def with_parameters(function: Function, parameters: tuple[tuple[str, Any], ...]) -> Function:
    if not parameters:
        return function
    try:
        (signature_of(function) or inspect.Signature()).bind_partial(**dict(parameters))
    except TypeError as error:
        raise UsageError(
            f"a parameter to tune is a keyword argument of the kernel, and it {error}"
        ) from None
    bound = functools.partial(function, **dict(parameters))
    vars(bound)["kernel_limits"] = limits_of(function)
    return bound


def load_candidate(
    problem: Problem | None, snapshot: Snapshot, device: Device, channel: Channel
) -> tuple[Function, OwnSettings]:
    settings = OwnSettings()
    if snapshot.implementation:
        function = implementation(problem, snapshot.name, is_direct=bool(snapshot.parameters))
        return with_parameters(function, snapshot.parameters), settings
    channel.begin(f"loading {snapshot.name}", is_candidate=True)
    with settings.applied(), device.running():
        function = load(snapshot)
    if type(function).__name__ in ("JITFunction", "Autotuner", "Heuristics"):
        raise CouldNotRun(
            f"{snapshot.name} is a Triton kernel; give the Python function that launches it"
        )
    return with_parameters(function, snapshot.parameters), settings


def _example(snapshot: Snapshot) -> Arguments:
    if snapshot.implementation:
        raise UsageError(
            "an example is a tuple of arguments, or 'file.py:function' that returns one"
        )
    if snapshot.pickled:
        return load(snapshot)
    torch.manual_seed(0)
    try:
        return as_arguments(load(snapshot)())
    except Exception as error:
        raise UsageError(f"{snapshot.name}() does not make an example: {describe(error)}") from None


def prepare(layer: Layer, snapshot: Snapshot, device: Device, channel: Channel) -> Subject:
    """Loads everything afresh, so no state is left from an earlier job."""
    forget_user_code()
    problem: Problem
    if layer.reference is None or layer.example is None:
        problem = op_problem(layer.name)
        function, settings = load_candidate(problem, snapshot, device, channel)
        if isinstance(function, torch.nn.Module):
            function.to(device.place)
    else:
        reference, _ = load_candidate(None, layer.reference, device, channel)
        function, settings = load_candidate(None, snapshot, device, channel)
        key = (layer.reference.digest, layer.example.digest)
        problem = ExampleProblem(layer.name, key, reference, function, _example(layer.example))
        channel.begin("running the reference on the example")
        study_reference(problem, device, problem.example_case)
    require_signature(problem, function, snapshot.name)
    try:
        writes = problem.declared_writes(function)
    except TypeError as error:
        raise CouldNotRun(f"{snapshot.name}: {error}") from None
    return Subject(problem, snapshot, function, device, settings, writes)
