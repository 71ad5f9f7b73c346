"""Gives an idle fork the page faults that its first job would otherwise wait for."""

from collections.abc import Iterator

import torch

from workbench.cases.layouts import place_inputs
from workbench.cases.recipe import DTYPES
from workbench.checking.calling import evaluate
from workbench.checking.kernel import op_problem
from workbench.checking.rule import Standard

_HEAP_MEGABYTES = 16


def steps() -> Iterator[None]:
    """It pauses often, so that a job need not wait for it. Only our own code runs."""
    problem = op_problem("rms_norm")
    for dtype in DTYPES:
        inputs = problem.build(problem.usual.changed(dtype=dtype))
        placed = place_inputs(inputs, "sliced", torch.device("cpu"))
        for output in evaluate(problem, problem.reference, placed.inputs).values():
            Standard.of(output, output)
        yield
    heap = []
    for _ in range(_HEAP_MEGABYTES):
        heap.append(bytearray(2**20))
        yield
