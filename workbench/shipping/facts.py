"""What a manifest must know about a layer and a device, from the worker."""

import io
import pkgutil
from typing import Any

import torch

import layerops
from layerops.dispatch.shipped import float_dtypes
from workbench.cases.example import ExampleProblem
from workbench.checking.request import CheckRequest
from workbench.checking.subject import prepare
from workbench.devices.device import Device
from workbench.errors import UsageError
from workbench.workers.channel import Channel


def gather(request: CheckRequest, device: Device, channel: Channel) -> dict[str, Any]:
    problem = prepare(request.layer, request.candidate, device, channel).problem
    facts: dict[str, Any] = {"device": device.kind, "dtypes": []}
    for dtype in request.dtypes or ():
        args, kwargs = problem.arguments(problem.build(problem.usual.changed(dtype=dtype)).values)
        facts["dtypes"].append(float_dtypes((*args, *kwargs.values())))
    if not isinstance(problem, ExampleProblem):
        return facts
    modules = (module.name for module in pkgutil.iter_modules(layerops.__path__))
    if problem.name in (*layerops.__all__, *modules):
        raise UsageError(f"layerops already has a {problem.name}; rename your reference")
    if not any(isinstance(arg, torch.Tensor) for arg in (*args, *kwargs.values())):
        raise UsageError("a promoted layer takes its tensors as arguments, not inside containers")
    example = problem.arguments(problem.build(problem.example_case).values)
    return facts | {
        "call": [len(args), sorted(kwargs)],
        "works_in_place": bool(problem.reference_writes),
        "example": _saved(example),
    }


def _saved(example: Any) -> bytes:
    """The same bytes for the same tensors, which a plain pickle of them is not."""
    torch.save(example, file := io.BytesIO())
    return file.getvalue()
