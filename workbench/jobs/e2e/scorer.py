"""The arithmetic of a model's verdict, in a process that no swapped kernel is loaded into."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.cases.maker import Inputs, Role
from workbench.cases.recipe import dtype_name
from workbench.checking.calling import Outputs
from workbench.checking.comparing import compare, mismatch
from workbench.checking.expectations import Expectations
from workbench.checking.kernel import op_problem
from workbench.checking.report import CaseResult
from workbench.checking.resources import use_threads_for
from workbench.checking.rule import BIAS_ELEMENTS, BIAS_ROWS, bias_limit_for, leaning
from workbench.devices.device import Device
from workbench.models.crossing import dtype_of
from workbench.models.drifting import Trace, distance, per_token
from workbench.models.report import Distance
from workbench.workers.channel import Channel

Key = tuple[str, str]  # A layer, and an op in it.


class Scorer:
    def __init__(self, device: Device, channel: Channel) -> None:
        self._device = device
        self._leanings: defaultdict[Key, list[tuple[Tensor, Tensor, int]]] = defaultdict(list)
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

    def judge(self, key: Key, args: tuple[Any, ...], outputs: Outputs, tf32: bool) -> CaseResult:
        problem = op_problem(key[1])
        values = dict(zip(problem.op.signature.parameters, args))
        roles: dict[str, Role] = {
            name: "activation" if value.is_floating_point() else "table"
            for name, value in values.items()
            if isinstance(value, Tensor)
        }
        case = problem.usual.changed(dtype=dtype_name(dtype_of(args)), values="real")
        expectations = Expectations(problem, self._device, backward=False, tf32=tf32)
        expected = expectations.for_inputs(case, Inputs(values, roles))
        seek = partial(expectations.seek_second_opinions, expected)
        verdict = mismatch(case, outputs, expected) or compare(case, outputs, expected, seek)
        for name, standard in expected.standards.items() if verdict.status == "passed" else ():
            if standard.reference.itemsize == 2 and standard.scale is not None:
                ours, theirs = (
                    standard.errors(each).nan_to_num(0, 0, 0).mean(1)
                    for each in (outputs[name], standard.reference)
                )
                self._leanings[key].append((ours, theirs, outputs[name].numel()))
        return verdict

    def biases(self) -> dict[Key, str]:
        """Bias shows only over many rows, so each layer's calls are pooled."""
        found: dict[Key, str] = {}
        for key, calls in self._leanings.items():
            ours, theirs, sizes = zip(*calls)
            if sum(sizes) >= BIAS_ELEMENTS and sum(map(len, ours)) >= BIAS_ROWS:
                _, wrong = leaning(torch.cat(ours), bias_limit_for(torch.cat(theirs).mean().item()))
                found |= {key: f"its errors {wrong}"} if wrong else {}
        return found
