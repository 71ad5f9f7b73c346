"""What a request names, as the worker holds it: the problem here, and the candidate apart."""

import hashlib
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from workbench.candidates import pickling
from workbench.candidates.loader import load
from workbench.candidates.op_ref import OpRef, as_arguments
from workbench.candidates.snapshot import Snapshot
from workbench.cases.example import ExampleProblem
from workbench.cases.input_factory import Inputs
from workbench.cases.problem import Arguments, Problem
from workbench.core.errors import UsageError
from workbench.core.tracebacks import describe
from workbench.devices.device import Device
from workbench.jobs.check.kernel_loader import load_kernel, op_problem, parameters_of
from workbench.jobs.check.runner import Loaded, Runner
from workbench.numerics.reference_cache import ReferenceCache, objects_in, portable, study_reference
from workbench.numerics.resources import use_threads_for
from workbench.workers import serialization
from workbench.workers.channel import Channel
from workbench.workers.remote import Remote

AnyRunner = TypeVar("AnyRunner", bound=Runner)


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


class _Weights(torch.nn.Module):
    """Stands for a candidate that is a module, of which a problem needs only the weights."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self._buffers.update(weights)


def _digest_of(inputs: Inputs) -> str:
    """A function that makes the example, or the weights, may read them from a file."""
    pickled, buffers = serialization.dumps(portable(inputs))
    digest = hashlib.sha256(pickled)
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()


def _load(runner: Remote[AnyRunner], layer: OpRef, snapshot: Snapshot, device: Device) -> Loaded:
    op = None if layer.reference else layer.name
    return runner.call(
        Runner.load, snapshot, op, device.context.exhaustive, device.context.debugging
    )


@dataclass
class LoadedKernel(Generic[AnyRunner]):
    layer: OpRef
    device: Device
    snapshot: Snapshot
    runner: Remote[AnyRunner]
    loaded: Loaded
    problem: Problem
    pickled_problem: bytes = b""  # Of a user's own layer. A runner finds an op by its name.

    def loaded_in(self, runner: Remote[AnyRunner], snapshot: Snapshot) -> Self:
        """Another function for the same problem, or the same one afresh, in another process."""
        loaded = _load(runner, self.layer, snapshot, self.device)
        return replace(self, snapshot=snapshot, runner=runner, loaded=loaded).bound()

    def bound(self) -> Self:
        if self.layer.example:
            self.runner.call(Runner.adopt, self.pickled_problem, self.layer.example.modules_only())
        problem = self.problem
        self.runner.call(Runner.bind, parameters_of(problem.reference), problem.reference_writes)
        return self


def prepare(
    layer: OpRef,
    snapshot: Snapshot,
    device: Device,
    channel: Channel,
    kind: type[AnyRunner] = Runner,  # type: ignore[assignment]
) -> LoadedKernel[AnyRunner]:
    """Loads the candidate in a fresh process, and a user's reference in this one."""
    runner = Remote(kind, device.target, channel)
    loaded = _load(runner, layer, snapshot, device)
    if layer.reference is None or layer.example is None:
        return LoadedKernel(layer, device, snapshot, runner, loaded, op_problem(layer.name)).bound()
    channel.begin("loading the example")
    use_threads_for(0)
    example = _example(layer.example)
    reference = load_kernel(None, layer.reference, device, channel, is_candidate=False)
    key, stand_in = (layer.reference.digest, layer.example.digest), _Weights(loaded.weights)
    problem = ExampleProblem(layer.name, key, reference, stand_in, example, loaded.keywords)
    inputs = ReferenceCache(problem, device, False, False).inputs(problem.example_case)
    problem.key = (problem.key, _digest_of(inputs))
    pickled = pickling.dump_without((problem, objects_in(inputs)), reference)
    channel.begin("running the reference on the example")
    study_reference(problem, device, problem.example_case)
    return LoadedKernel(layer, device, snapshot, runner, loaded, problem, pickled).bound()
