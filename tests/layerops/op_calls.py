"""Arguments for any op."""

from layerops.dispatch.registry import OPS
from workbench.cases.problem import OpProblem

TUNED = [name for name, op in OPS.items() if "numba" in op.names]
PRODUCTS = ("linear", "awq_dequantize", "awq_gemm", "attention")  # All their floats have one dtype.


def arguments(op, **changes):
    problem = OpProblem(OPS[op])
    return problem.arguments(problem.build(problem.usual.changed(**changes)).values)[0]


def batch(op, size, **changes):
    return arguments(op, **dict.fromkeys(OpProblem(OPS[op]).batch_dims, size), **changes)
