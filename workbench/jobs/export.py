"""One case's inputs, saved for a script that needs no workbench."""

import io
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from workbench.cases.layouts import laid_out_on_meta
from workbench.core.case import Case
from workbench.core.errors import UsageError
from workbench.devices.device import Device
from workbench.jobs.check.loaded_kernel import prepare
from workbench.jobs.check.runner import Runner
from workbench.jobs.requests import CheckRequest
from workbench.workers.channel import Channel


def save_inputs(request: CheckRequest, device: Device, channel: Channel) -> dict[str, Any]:
    kernel = prepare(request.layer, request.candidate, device, channel, Runner)
    if names := kernel.runner.call(Runner.observations).attributes:
        raise UsageError(f"cannot export the value that you set {names[0]} to; set it in its file")
    problem = kernel.problem
    case = problem.complete((request.cases or [Case()])[0])
    inputs = problem.build(case)
    placed = problem.arguments(laid_out_on_meta(inputs, case.layout).values)
    tensors = [leaf for leaf in tree_leaves(placed) if isinstance(leaf, torch.Tensor)]
    layouts = [(list(tensor.stride()), tensor.storage_offset() % 2) for tensor in tensors]
    modules = {}  # The text of each that the candidate imports, by its path under one root.
    for name, path in request.candidate.module_paths().items():
        ending = "/__init__.py" if Path(path).name == "__init__.py" else ".py"
        modules[name.replace(".", "/") + ending] = request.candidate.files[path]
    saved = {"arguments": problem.arguments(inputs.values), "layouts": layouts, "modules": modules}
    torch.save(saved, file := io.BytesIO())
    return {"case": case, "device": device.kind, "inputs": file.getvalue()}
