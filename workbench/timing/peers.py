"""What a candidate is timed against."""

import types
from collections.abc import Callable
from functools import lru_cache

import torch

from workbench.candidates.freezing import PRODUCTION
from workbench.cases.maker import Inputs
from workbench.cases.problem import Function, OpProblem, Problem
from workbench.cases.recipe import Case
from workbench.checking.subject import implementation
from workbench.timing import vllm_peer

Maker = Callable[[Case, Inputs], Function | None]


@lru_cache(maxsize=64)
def _compiled(reference: Function, case: Case) -> Function:
    """For this very shape, which is torch.compile at its fastest."""
    if isinstance(reference, types.FunctionType):  # Dynamo keeps its guards by code object.
        source = reference
        reference = types.FunctionType(
            source.__code__.replace(),
            source.__globals__,
            None,
            source.__defaults__,
            source.__closure__,
        )
        reference.__kwdefaults__ = source.__kwdefaults__
    # As a plain function, so that a module which already holds its weights is not given them again.
    compiled = torch.compile(reference, dynamic=False)
    return compiled.__call__ if isinstance(compiled, torch.nn.Module) else compiled


def makers(problem: Problem, candidate: str) -> dict[str, Maker]:
    """For each peer, what gives its function for a case, or None if it has no such op."""
    found: dict[str, Maker] = {
        "eager": lambda case, inputs: problem.reference,
        "torch.compile": lambda case, inputs: _compiled(
            problem.bound(problem.reference, inputs.values), case
        ),
    }
    if isinstance(problem, OpProblem):
        found["aten"] = lambda case, inputs: problem.spec.aten
        found["vllm"] = lambda case, inputs: vllm_peer.peer(problem.name)
        if candidate != PRODUCTION:
            found[PRODUCTION] = lambda case, inputs: implementation(problem, PRODUCTION)
    return found
