"""An all-reduce as a function of every rank's input, which the usual tolerance can then judge."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from layerops.collectives.backend import sum_in_order
from layerops.collectives.entry import NAME
from layerops.spec import ROWS, WIDTH
from workbench.cases.input_factory import CaseInputFactory, Inputs
from workbench.cases.problem import Arguments, Function, Problem
from workbench.core.case import Case
from workbench.core.errors import UsageError

# A case may name a rank that pauses before each line of Python, or one that is stopped at random.
SLOWED, STOPPED = DELAYS = ("slowed", "stopped")
_MOST_DELAYED_RANKS = 4
_OVER_A_MEGABYTE = {"rows": 521, "width": 577}


def delays_of(case: Case) -> dict[str, int]:
    return {name: rank for name, rank in case.settings if name in DELAYS}


def undelayed(case: Case) -> Case:
    return dataclasses.replace(case, settings=tuple(s for s in case.settings if s[0] not in DELAYS))


class AllReduceProblem(Problem):
    has_free_rank = True

    def __init__(self, world_size: int) -> None:
        self.name, self.key, self.world_size = NAME, (NAME, world_size), world_size
        self.reference, self.dims = sum_in_order, {"rows": ROWS, "width": WIDTH}
        self._names = [f"x on rank {rank}" for rank in range(world_size)]

    def build(self, case: Case) -> Inputs:
        factory = CaseInputFactory(undelayed(case))
        values = {name: factory.rows(case["rows"], case["width"]) for name in self._names}
        return Inputs(values, dict.fromkeys(values, "activation"))

    def size(self, case: Case) -> int:
        return (self.world_size + 1) * case["rows"] * case["width"]

    def arguments(self, values: Mapping[str, Any]) -> Arguments:
        return tuple(values[name] for name in self._names), {}

    def declared_writes(self, function: Function) -> tuple[str, ...]:
        return ()

    def allows(self, case: Case) -> bool:
        return super().allows(case) and case.weights == "usual" and case.mode == "eager"

    def timed(self) -> list[Case]:
        short = [Case().changed(rows=1, width=width) for width in (256, 1024)]
        return short + [Case().changed(rows=rows, width=4096) for rows in (1, 4, 16, 64, 128, 512)]

    def complete(self, partial: Case, has_values: bool = True) -> Case:
        for name, rank in (delays := delays_of(partial)).items():
            if rank not in range(self.world_size):
                raise UsageError(f"{name} names a rank, from 0 to {self.world_size - 1}")
        return super().complete(undelayed(partial), has_values).changed(**delays)

    def with_delays(self, case: Case) -> list[Case]:
        """The case called back to back, with each rank in turn falling behind in each way."""
        size = self.world_size
        ranks = dict.fromkeys([*range(min(size, _MOST_DELAYED_RANKS) - 1), size - 1])
        case = undelayed(case)
        # Only a stop reaches inside compiled code, and it takes many to land in the right place.
        calls = max(3, min(200, 20_000_000 // max(self.size(case), 1)))
        return [
            *(case.changed(calls=3, slowed=rank) for rank in ranks),
            *(case.changed(calls=calls, stopped=rank) for rank in ranks),
        ]

    def races(self, dtypes: Sequence[str], seed: int) -> list[Case]:
        """Small and large, since the size picks the algorithm."""
        usual = self.usual.changed(seed=seed)
        return [
            *self.with_delays(usual.changed(dtype=dtypes[-1])),
            *self.with_delays(usual.changed(dtype=dtypes[0], **_OVER_A_MEGABYTE)),
        ]
