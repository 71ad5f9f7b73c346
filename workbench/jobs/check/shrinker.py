"""Makes a failing case as small and plain as it can be, and notes what the failure needs."""

import time
from dataclasses import dataclass, field
from typing import Any

from workbench.core.case import Case
from workbench.jobs.check.case_runner import CaseRun, CaseRunner

_MOST_ATTEMPTS, _MOST_SECONDS = 60, 15.0
_PLAIN = ("layout", "rank", "calls", "values", "weights", "config")
_VALUE_FAULTS = {"wrong_values", "not_finite"}


@dataclass
class Shrunk:
    smallest: CaseRun
    # For each setting without which the first case passes: the value that passed.
    passes_with: dict[str, Any] = field(default_factory=dict)


class _Shrinker:
    def __init__(self, runner: CaseRunner, first: CaseRun) -> None:
        self.runner, self.shrunk = runner, Shrunk(first)
        self.attempts, self.deadline = 0, time.monotonic() + _MOST_SECONDS

    @property
    def case(self) -> Case:
        return self.shrunk.smallest.result.case

    def still_fails(self, name: str, value: Any) -> bool:
        case = self.case.changed(**{name: value})
        if case == self.case:
            return True
        is_spent = self.attempts >= _MOST_ATTEMPTS or time.monotonic() > self.deadline
        if is_spent or self.runner.channel.needs_restart or not self.runner.problem.allows(case):
            return False
        self.attempts += 1
        attempt = self.runner.attempt(case)
        kinds = {attempt.result.kind, self.shrunk.smallest.result.kind}
        if attempt.result.status == "passed":
            self.shrunk.passes_with[name] = value
        elif attempt.result.status == "failed" and (len(kinds) == 1 or kinds <= _VALUE_FAULTS):
            self.shrunk.smallest = attempt
            return True
        return False

    def bisect(self, name: str, step: int) -> None:
        if self.case[name] == 0:
            self.still_fails(name, 1)
            return
        low = 0  # In steps: the failure is not seen here, and is seen at the case's own size.
        for size in (1, 2, 3):
            if size * step >= self.case[name] or self.still_fails(name, size * step):
                return
            low = size
        while (high := self.case[name] // step) - low > 1:
            # Limits lie at powers of two, and most other faults show just past one.
            power = 1 << low.bit_length()
            size = power if power < high else low + 1 if low == power // 2 else (low + high) // 2
            if not self.still_fails(name, size * step):
                low = size


def shrink(runner: CaseRunner, first: CaseRun) -> Shrunk:
    shrinker, problem = _Shrinker(runner, first), runner.problem
    if not shrinker.still_fails("mode", "eager"):  # Every further attempt would be a compilation.
        return shrinker.shrunk
    for name in _PLAIN:
        shrinker.still_fails(name, getattr(Case(), name))
    for name, choices in problem.options.items():
        shrinker.still_fails(name, choices[0])
    for name, dim in problem.dims.items():
        shrinker.bisect(name, dim.step)
    return shrinker.shrunk
