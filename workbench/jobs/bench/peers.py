"""What a candidate is timed against."""

import inspect
from collections.abc import Callable
from functools import lru_cache

import torch

from layerops.dispatch.inductor import copy_function
from workbench.candidates.capture import PRODUCTION
from workbench.cases.input_factory import Inputs
from workbench.cases.problem import Function, OpProblem, Problem
from workbench.core.case import Case
from workbench.jobs.bench import liger_peer, quantized_peers, vllm_peer
from workbench.jobs.check.kernel_loader import implementation

PeerFactory = Callable[[Case, Inputs], Function | None]


@lru_cache(maxsize=64)
def _compiled(reference: Function, case: Case) -> Function:
    """For this very shape, which is torch.compile at its fastest."""
    function = reference if inspect.isfunction(reference) else lambda *a, **k: reference(*a, **k)
    return torch.compile(copy_function(function), dynamic=False)


def _weight(inputs: Inputs) -> list[torch.Tensor]:
    return list(inputs.tensors().values())[1:]


def makers(problem: Problem, candidate: str) -> dict[str, PeerFactory]:
    """For each peer, what gives its function for a case, or None if it has no such op."""
    found: dict[str, PeerFactory] = {
        "eager": lambda case, inputs: problem.reference,
        "torch.compile": lambda case, inputs: _compiled(
            problem.bound(problem.reference, inputs.values), case
        ),
    }
    if isinstance(problem, OpProblem):
        found["aten"] = lambda case, inputs: problem.spec.aten
        found["vllm"] = lambda case, inputs: vllm_peer.peer(problem.name, inputs.values)
        found["liger"] = lambda case, inputs: (
            liger_peer.peer(problem.name) if next(iter(inputs.tensors().values())).is_cuda else None
        )
        if problem.name == "awq_gemm":
            found["dense"] = lambda case, inputs: quantized_peers.dense(*_weight(inputs))
            found["int4"] = lambda case, inputs: quantized_peers.int4(*_weight(inputs))
        if candidate != PRODUCTION:
            found[PRODUCTION] = lambda case, inputs: implementation(problem, PRODUCTION)
    return found
