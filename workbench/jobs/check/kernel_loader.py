"""Loads a candidate, in the process that will run it."""

import contextlib
import functools
import inspect
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

import layerops
from layerops.dispatch.registry import find
from layerops.dispatch.traits import traits_of
from workbench.candidates import attributes
from workbench.candidates.capture import PRODUCTION
from workbench.candidates.chosen import Chosen
from workbench.candidates.languages import LANGUAGES
from workbench.candidates.loader import load, prefer_modules
from workbench.candidates.snapshot import Attribute, Snapshot
from workbench.cases.problem import Function, OpProblem, Problem, signature_of
from workbench.core.errors import CouldNotRun, KernelFault, UsageError
from workbench.core.targets import CPU
from workbench.devices.device import Device
from workbench.workers.channel import Channel
from workbench.workers.remote import Remote


def implementation(problem: Problem | None, name: str, is_direct: bool = False) -> Function:
    if not isinstance(problem, OpProblem):
        raise UsageError(f"no %%kernel cell defines {name!r}; give a callable or 'my.py:function'")
    public = getattr(layerops, problem.name)
    if name == PRODUCTION:
        return public
    try:
        problem.op.require(name)
    except ValueError as error:
        raise UsageError(f"{error}, and a file's function is given as 'file.py:function'") from None

    return problem.op.by_name[name].function if is_direct else Chosen(problem.name, name)


def parameters_of(function: Function) -> str:
    return ", ".join((signature_of(function) or inspect.Signature()).parameters)


def require_signature(problem: Problem, function: Function, name: str, wanted: str) -> None:
    if not (signature := signature_of(function)):
        return
    args, kwargs = problem.arguments(defaultdict(object))
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise CouldNotRun(
            f"{name}({parameters_of(function)}) has the wrong signature: {error}; "
            f"it must take ({wanted})"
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
        raise UsageError(f"only keyword arguments can be tuned, and the kernel {error}") from None
    bound = functools.partial(function, **dict(parameters))
    vars(bound)["kernel_limits"] = traits_of(function)
    return bound


class _Importer:
    """Imports the user's modules as their process did: with no fake device, and no later edit."""

    def __init__(self, device: Device, channel: Channel) -> None:
        pass

    def differing(self, snapshot: Snapshot) -> tuple[Attribute, ...]:
        prefer_modules(replace(snapshot, files=snapshot.files | dict(snapshot.as_imported)))
        return attributes.differing(snapshot).attributes


def _restore_attributes(snapshot: Snapshot, device: Device, channel: Channel) -> None:
    with device.running():
        changed = attributes.differing(replace(snapshot, pickled=None))
    # A fake device changes what an import gives, and so does an edit. Neither is a setting.
    if changed.attributes and (device.target.is_fake or snapshot.as_imported):
        with contextlib.closing(Remote(_Importer, CPU, channel)) as plain:
            changed = replace(changed, attributes=plain.call(_Importer.differing, changed))
    with device.running():
        attributes.restore(changed)
    device.observations.attributes += map(str, changed.attributes)


def load_kernel(
    problem: Problem | None,
    snapshot: Snapshot,
    device: Device,
    channel: Channel,
    is_candidate: bool = True,
) -> Function:
    """Whatever the user's code does to this process from here on, it keeps."""
    if snapshot.implementation:
        function = implementation(problem, snapshot.name, is_direct=bool(snapshot.parameters))
        return with_parameters(function, snapshot.parameters)
    channel.begin(f"loading {snapshot.name}", is_candidate=is_candidate)
    try:
        with device.running():
            function = load(snapshot)
        _restore_attributes(snapshot, device, channel)
    except KernelFault as fault:
        raise CouldNotRun(f"{snapshot.name} does not load: {fault}") from None
    if language := next((each.NAME for each in LANGUAGES if each.needs_launcher(function)), None):
        raise CouldNotRun(
            f"{snapshot.name} is a {language} kernel; give the Python function that launches it"
        )
    if problem and isinstance(function, torch.nn.Module):
        function.to(device.torch_device)
    return with_parameters(function, snapshot.parameters)
