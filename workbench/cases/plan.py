"""Which cases a check runs, cheapest first."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from layerops.spec import Dim
from workbench.cases.problem import Problem
from workbench.core.case import EXAMPLE, LAYOUTS, VALUES, WEIGHTS, Case

# In elements read and written. A small case runs in every dtype, and a huge one in just one.
_SMALL, _BUDGET, _HUGE = 100_000, 300_000, 1_200_000
_RANDOM_CASES = 12
_VERY_LONG = 16_384


def _least(dim: Dim) -> int:
    lowest = max(min(dim.edge_cases), min(dim.default, 3 if dim.is_batch else 5))
    return min(dim.default, -(-lowest // dim.step) * dim.step)


class _Planner:
    def __init__(self, problem: Problem, dtypes: Sequence[str], seed: int) -> None:
        self.problem, self.dtypes = problem, dtypes
        self.random = random.Random(seed)
        self.usual = self.fitted(problem.usual.changed(seed=seed))
        self._rotation = itertools.cycle(self.random.sample(list(dtypes), len(dtypes)))

    def fitted(self, case: Case, kept: str = "", budget: int = _BUDGET) -> Case:
        """With its other dimensions halved until it is within the budget, if that can be done."""
        while self.problem.size(case) > budget:
            halves = [
                (case[name] / _least(dim), case.changed(**{name: half}))
                for name, dim in self.problem.dims.items()
                if name != kept
                and (half := max(_least(dim), case[name] // 2 // dim.step * dim.step)) < case[name]
            ]
            allowed = [pair for pair in halves if self.problem.allows(pair[1])]
            if not allowed:
                break
            case = max(allowed, key=lambda pair: pair[0])[1]
        return case

    def with_edge(self, name: str, size: int) -> Case | None:
        """The usual case at this size, with one other size moved if the op needs that."""
        case = self.usual.changed(**{name: size})
        moved = (
            case.changed(**{other: edge})
            for other, dim in self.problem.dims.items()
            for edge in dim.edge_cases
            if other != name
        )
        found = next(filter(self.problem.allows, itertools.chain([case], moved)), None)
        return found and self.fitted(found, name)

    def in_dtypes(self, case: Case) -> Iterator[Case]:
        size = self.problem.size(case)
        count = len(self.dtypes) if size <= _SMALL else 2 if size <= _HUGE else 1
        chosen = (
            self.dtypes if count >= len(self.dtypes) else itertools.islice(self._rotation, count)
        )
        return (case.changed(dtype=dtype) for dtype in list(chosen))

    def at_usual_size(self) -> Iterator[Case]:
        usual, problem = self.usual, self.problem
        yield usual
        yield from (usual.changed(**chosen) for chosen in problem.variations)
        yield from (usual.changed(values=family) for family in VALUES)
        yield from (usual.changed(weights=family) for family in WEIGHTS)
        for name, choices in problem.options.items():
            yield from (usual.changed(values="tiny", **{name: choice}) for choice in choices)
        yield usual.changed(calls=2)
        yield from (usual.changed(layout=layout) for layout in LAYOUTS if layout != "far_apart")

    def with_batch(self, size: int, **changes: Any) -> Case:
        return self.usual.changed(**dict.fromkeys(self.problem.batch_dims, size), **changes)

    def at_other_sizes(self) -> Iterator[Case]:
        problem = self.problem
        yield self.with_batch(1, calls=2)
        yield self.with_batch(3, layout="far_apart")
        if problem.has_free_rank:
            yield self.with_batch(1, rank=1)
            yield self.with_batch(0, rank=3)
            yield self.with_batch(30, rank=4)
            for layout in ("contiguous", "sliced", "permuted"):
                yield self.with_batch(10, rank=3, layout=layout)
        for name, dim in problem.dims.items():
            yield from filter(None, (self.with_edge(name, size) for size in dim.edge_cases))
            if not dim.is_batch and (longest := self.with_edge(name, max(dim.edge_cases))):
                yield longest.changed(values="offset")  # Long sums overflow, or drop their tail.
        if problem.is_example:  # Its sizes may be tied in ways that we cannot see.
            inner = [name for name, dim in problem.dims.items() if not dim.is_batch]
            yield self.fitted(self.usual.changed(**{name: 3 * self.usual[name] for name in inner}))

    def switched(self) -> Iterator[Case]:
        """A switch picks another code path, which has edges of its own."""
        problem = self.problem
        for option, choices in problem.options.items():
            if type(choices[0]) is not bool or (not choices[0]) not in choices:
                continue
            for name, dim in problem.dims.items():
                for case in filter(None, (self.with_edge(name, size) for size in dim.edge_cases)):
                    if problem.size(case) <= _BUDGET:
                        yield case.changed(**{option: not case[option]}, dtype=next(self._rotation))

    def drawn(self) -> Iterator[Case]:
        problem, pick = self.problem, self.random.choice
        while True:
            sizes = {
                name: dim.step * self.random.randint(1, max(1, pick(dim.edge_cases) // dim.step))
                for name, dim in problem.dims.items()
            }
            if problem.is_example and problem.options:  # Not all of its combinations are allowed.
                options = pick(problem.variations)
            else:
                options = {name: pick(choices) for name, choices in problem.options.items()}
            case = self.usual.changed(
                **sizes,
                **options,
                dtype=next(self._rotation),
                values=pick(VALUES),
                layout=pick(LAYOUTS[:-1]),
            )
            if problem.allows(case):
                yield self.fitted(case, budget=_SMALL)

    def large(self, budget: int) -> Case:
        """Large in every dimension at once, so that threads and tiles all come into play."""
        case = self.usual
        for name in itertools.islice(itertools.cycle(self.problem.dims), 40):
            grown = case.changed(**{name: 2 * case[name]})
            if self.problem.size(grown) <= budget and self.problem.allows(grown):
                case = grown
        return case.changed(dtype=next(self._rotation))


def small_usual(problem: Problem) -> Case:
    return _Planner(problem, problem.dtypes, 0).usual


def plan(
    problem: Problem, dtypes: Sequence[str], seed: int, has_values: bool, quick: bool
) -> list[Case]:
    """`quick` keeps the very longest sizes to one dtype: each takes seconds to compile."""
    planner = _Planner(problem, dtypes, seed)
    first = [c.changed(dtype=dtype) for c in planner.at_usual_size() for dtype in dtypes]
    if problem.is_example and problem.dtypes[0] in dtypes:
        first.insert(0, problem.usual.changed(values=EXAMPLE, weights=EXAMPLE))
    rest = [each for case in planner.at_other_sizes() for each in planner.in_dtypes(case)]
    rest += itertools.islice(planner.drawn(), _RANDOM_CASES)
    rest.append(planner.large(2 * _HUGE if has_values else 2**40))
    rest += planner.switched()
    if quick:
        inner = [name for name, dim in problem.dims.items() if not dim.is_batch]
        dtype = dtypes[seed % len(dtypes) - 2 if len(dtypes) > 1 else 0]
        rest = [
            c.changed(dtype=dtype) if any(c[n] > _VERY_LONG for n in inner) else c for c in rest
        ]
    cases = [*first, *sorted(rest, key=problem.size)]
    if not has_values:
        cases = [case.changed(values="normal", weights="usual", calls=1) for case in cases]
    return [case for case in dict.fromkeys(cases) if problem.allows(case)]


def in_other_modes(
    cases: Sequence[Case], dtypes: Sequence[str], modes: Sequence[str], backward: bool
) -> list[Case]:
    """The first case in each dtype, called each way. A schema may lie for one dtype or layout."""
    firsts = [first for dtype in dtypes for first in [c for c in cases if c.dtype == dtype][:1]]
    found = [case.changed(mode=mode) for mode in modes for case in firsts]
    if "opcheck" in modes:
        found += [case.changed(mode="opcheck", layout="transposed") for case in firsts[:1]]
    found.sort(key=lambda case: modes.index(case.mode))
    return [case for case in found if not (backward and case.mode == "exported")]
