"""Calls a reference or a candidate on a case's inputs, and names what comes back."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.cases.maker import Inputs
from workbench.cases.problem import Function, Problem

Outputs = dict[str, Tensor]
INCOMING, GRADIENT = "incoming gradient of ", "gradient of "


def _named(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    elif torch.overrides.is_tensor_like(value):
        yield name, torch.clone(value)
    elif isinstance(value, bool | int | float):
        yield name, torch.tensor(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        yield from _named(name, vars(value))
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(f"{name}[{key!r}]", item)


def named_outputs(result: Any) -> Outputs:
    return dict(_named("output", result))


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
