"""Calls a reference or a candidate on a case's inputs."""

from collections.abc import Sequence

import torch

from workbench.cases.input_factory import Inputs
from workbench.cases.outputs import Outputs, named_outputs
from workbench.cases.problem import Function, Problem

INCOMING, GRADIENT = "incoming gradient of ", "gradient of "


def evaluate(
    problem: Problem,
    function: Function,
    inputs: Inputs,
    declared: Sequence[str] = (),
    backward: bool = False,
    caller: Function | None = None,
) -> Outputs:
    """Its results, the inputs that the reference writes, and with `backward` the gradients."""
    values, leaves = dict(inputs.values), {}
    for name, role in inputs.roles.items():
        if backward and role in ("activation", "weight"):
            leaves[name] = values[name] = values[name].requires_grad_()
            if name in (
                *declared,
                *problem.reference_writes,
            ):  # Autograd forbids writing to a leaf.
                values[name] = values[name].clone()
    with torch.set_grad_enabled(backward):
        result = problem.call(function, values, caller)
    in_place_of_results = [name for name in declared if name not in problem.reference_writes]
    if result is None and in_place_of_results:
        written = [values[name] for name in in_place_of_results]
        result = written if len(written) > 1 else written[0]
    outputs = named_outputs(result)
    outputs |= {f"{name} after the call": values[name] for name in problem.reference_writes}
    if backward:
        outputs |= _gradients(outputs, leaves, inputs)
    return {name: tensor.detach() for name, tensor in outputs.items()}


def _gradients(outputs: Outputs, leaves: Outputs, inputs: Inputs) -> Outputs:
    pairs = [
        (output, inputs.values[INCOMING + name])
        for name, output in outputs.items()
        if INCOMING + name in inputs.values
    ]
    if any(output.shape != incoming.shape for output, incoming in pairs):
        return {}
    if not (tracked := [pair for pair in pairs if pair[0].requires_grad]):
        if not any(output.numel() for output, _ in pairs):
            return {GRADIENT + name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
        raise RuntimeError("its results have no gradient; wrap it in a torch.autograd.Function")
    results, incoming = zip(*tracked)
    found = torch.autograd.grad(results, list(leaves.values()), incoming, allow_unused=True)
    return {
        GRADIENT + name: torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), found)
    }
