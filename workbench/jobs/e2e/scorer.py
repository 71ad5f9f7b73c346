"""The arithmetic of a model's verdict, in a process that no swapped kernel is loaded into."""

from typing import Any

from torch import Tensor

from workbench.cases.input_factory import Inputs, Role
from workbench.cases.outputs import Outputs
from workbench.core.case import dtype_name
from workbench.core.reports.check import CaseResult
from workbench.core.reports.model import Distance
from workbench.devices.device import Device
from workbench.jobs.check.kernel_loader import op_problem
from workbench.jobs.e2e.drift import Trace, distance, per_token
from workbench.jobs.e2e.offload import dtype_of
from workbench.numerics.comparison import compare
from workbench.numerics.reference_cache import ReferenceCache
from workbench.numerics.resources import use_threads_for
from workbench.numerics.tolerance import PooledBias, bias_limit_for
from workbench.workers.channel import Channel

Key = tuple[str, str]  # A layer, and an op in it.


class Scorer:
    def __init__(self, device: Device, channel: Channel) -> None:
        self._device = device
        self._biases: dict[Key, tuple[PooledBias, PooledBias]] = {}  # Ours, and the reference's.
        use_threads_for(0)

    def keep(self, original: Trace) -> None:
        self._original = original

    def distance(self, run: Trace) -> Distance:
        return distance(run, self._original)

    def drift(self, blocks: dict[str, Tensor]) -> dict[str, tuple[list[float], float]]:
        """After each block: every token's, and their median."""
        found = {
            name: per_token(rows, self._original.blocks[name]) for name, rows in blocks.items()
        }
        return {name: (drift.tolist(), drift.median().item()) for name, drift in found.items()}

    def check(self, key: Key, args: tuple[Any, ...], outputs: Outputs, tf32: bool) -> CaseResult:
        problem = op_problem(key[1])
        values = dict(zip(problem.op.signature.parameters, args))
        roles: dict[str, Role] = {
            name: "activation" if value.is_floating_point() else "table"
            for name, value in values.items()
            if isinstance(value, Tensor)
        }
        case = problem.usual.changed(dtype=dtype_name(dtype_of(args)), values="real")
        references = ReferenceCache(problem, self._device, backward=False, tf32=tf32)
        expected = references.for_inputs(case, Inputs(values, roles))
        verdict = compare(case, outputs, expected, references)
        ours, theirs = self._biases.setdefault(key, (PooledBias(), PooledBias()))
        for name, tolerance in expected.tolerances.items() if verdict.status == "passed" else ():
            ours.add(tolerance, outputs[name])
            theirs.add(tolerance, tolerance.reference)
        return verdict

    def biases(self) -> dict[Key, str]:
        """Bias shows only over many rows, so each layer's calls are pooled."""
        return {
            key: f"its errors {fault}"
            for key, (ours, theirs) in self._biases.items()
            if (fault := ours.fault(bias_limit_for(theirs.mean)))
        }
