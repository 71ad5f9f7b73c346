"""What a manifest must know about a layer and a device, from the worker."""

import dataclasses
import io
import pkgutil
from typing import Any

import torch

import layerops
from layerops.dispatch.guards import Guards, describe
from layerops.dispatch.hardware import chip_of
from layerops.dispatch.parameters import Parameters
from layerops.dispatch.tuning_tables import float_dtypes
from workbench.cases.example import ExampleProblem
from workbench.cases.problem import Arguments, Problem, signature_of
from workbench.core.case import Case
from workbench.core.errors import UsageError
from workbench.devices.device import Device
from workbench.jobs.check.loaded_kernel import prepare
from workbench.jobs.requests import CheckRequest
from workbench.workers.channel import Channel


def gather(request: CheckRequest, device: Device, channel: Channel) -> dict[str, Any]:
    """The request's cases are those that passed."""
    problem = prepare(request.layer, request.candidate, device, channel).problem
    cases = dict.fromkeys(Case(c.dtype, c.settings, rank=c.rank) for c in request.cases or ())
    calls = [_without_values(problem, case) for case in cases]
    parameters = Parameters(signature_of(problem.reference))
    described = [describe(parameters.significant(parameters.bind(*call) or {})) for call in calls]
    dtypes = {tuple(float_dtypes((*args, *kwargs.values()))): 0 for args, kwargs in calls}
    facts: dict[str, Any] = {
        "device": device.kind,
        "chips": _chips(device),
        "dtypes": list(map(list, dtypes)),
        "covered": dataclasses.asdict(Guards.of(described, with_shapes=problem.is_example)),
    }
    if not isinstance(problem, ExampleProblem):
        return facts
    modules = (module.name for module in pkgutil.iter_modules(layerops.__path__))
    if problem.name in (*layerops.__all__, *modules):
        raise UsageError(f"layerops already has a {problem.name}; rename your reference")
    args, kwargs = problem.arguments(problem.build(problem.example_case).values)
    if not any(isinstance(arg, torch.Tensor) for arg in (*args, *kwargs.values())):
        raise UsageError("a promoted layer takes its tensors as arguments, not inside containers")
    for name, leaf in described[0]:
        if isinstance(leaf, str) and " at 0x" in leaf:
            raise UsageError(
                f"production could not tell that {name} is the one that was checked; "
                "make it a part of the layer, or a function that a module defines"
            )
    torch.save((args, kwargs), file := io.BytesIO())  # Unlike a pickle, it gives repeatable bytes.
    return facts | {
        "call": [len(args), list(kwargs)],
        "works_in_place": bool(problem.reference_writes),
        "example": file.getvalue(),
    }


def _without_values(problem: Problem, case: Case) -> Arguments:
    with torch.device("meta"):
        return problem.arguments(problem.build(case).values)


def _chips(device: Device) -> list[dict[str, Any]]:
    if device.kind != "cuda":
        return []
    with device.running():
        return [chip_of(torch.device("cuda", device.torch_device.index or 0))]
