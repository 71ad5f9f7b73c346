"""Gives an idle fork the page faults that its first job would otherwise wait for.

The template imports this module, and with it the jobs that must start at once.
"""

from collections.abc import Iterator

import torch

import workbench.jobs.bench.loop
import workbench.jobs.check.loop
import workbench.jobs.diff.tiles  # noqa: F401
from workbench.cases.layouts import place_inputs
from workbench.core.case import DTYPES
from workbench.jobs.check.kernel_loader import op_problem
from workbench.numerics.evaluation import evaluate
from workbench.numerics.tolerance import Tolerance

_HEAP_MEGABYTES = 16


def steps() -> Iterator[None]:
    """It pauses often, so that a job need not wait for it. Only our own code runs."""
    problem = op_problem("rms_norm")
    for dtype in DTYPES:
        inputs = problem.build(problem.usual.changed(dtype=dtype))
        placed = place_inputs(inputs, "sliced", torch.device("cpu"))
        for output in evaluate(problem, problem.reference, placed.inputs).values():
            Tolerance.of(output, output)
        yield
    heap = []
    for _ in range(_HEAP_MEGABYTES):
        heap.append(bytearray(2**20))
        yield
