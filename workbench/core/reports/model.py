"""What a whole-model comparison found, as plain data."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from workbench.core.reports.base import Report, Status
from workbench.core.reports.check import Observations

TOP_K = 5
# How many times the model's own rounding noise may be seen. KL goes as the square of the drift.
DRIFT_MARGIN, KL_MARGIN = 2, 4
_MOST_CHANGE = 0.15


class Progress(NamedTuple):
    doing: str
    done: int
    planned: int


@dataclass
class LayerResult:
    """One op in one layer. `error` and `allowed` are normalized errors, of its worst call."""

    layer: str
    op: str
    calls: dict[str, int] = field(default_factory=dict)  # By implementation.
    error: float | None = None
    allowed: float | None = None
    fault: str = ""
    drift: float | None = None  # The median token's, at the end of this layer's block.


@dataclass(frozen=True)
class Drift:
    """At a block's output: each token's relative L2 error against the unpatched model."""

    block: str
    tokens: list[float]
    median: float
    noise: float  # The largest median that correct code gave.

    def holds(self, layer: str) -> bool:
        return f"{layer}.".startswith(f"{self.block}.")


@dataclass(frozen=True)
class Distance:
    """Between two models' logits, over all positions, with the same tokens fed to both."""

    kl: float
    drift: float  # The mean over tokens.
    top_1: float
    top_k: float

    def is_within(self, noise: "Distance") -> bool:
        return self.kl <= KL_MARGIN * noise.kl and self.drift <= DRIFT_MARGIN * noise.drift


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    text: str
    tokens_per_second: float | None = None  # None too if it was too noisy to compare.
    spread: float = 0.0  # Of the steps' times, as a share of their median.
    is_noisy: bool = False

    def confirmed_by(self, again: "Generation") -> "Generation":
        """With the uncertainty that a second timing of the same thing shows."""
        rates = self.tokens_per_second, again.tokens_per_second
        if rates[0] and rates[1] and (change := abs(rates[1] / rates[0] - 1)) <= _MOST_CHANGE:
            return replace(self, spread=max(self.spread, change))
        return replace(self, tokens_per_second=None, is_noisy=True)


@dataclass(frozen=True)
class Step:
    """One run of the bisection, with only these layers swapped."""

    swapped: str
    count: int
    kl: float
    passed: bool


@dataclass(repr=False)
class ModelData(Report):
    model: str
    target: str
    compiled: bool
    ran_on: str = ""
    dtype: str = ""
    device_dtype: str = ""
    positions: int = 0
    layers: list[LayerResult] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    never_ran: dict[str, str] = field(default_factory=dict)  # What was asked for, and why not.
    drift: list[Drift] = field(default_factory=list)
    output: Distance | None = None
    noise: Distance | None = None
    before: Generation | None = None
    after: Generation | None = None
    time_shares: dict[str, float] = field(default_factory=dict)
    bisection: list[Step] = field(default_factory=list)
    at_fault: list[tuple[str, str]] = field(default_factory=list)  # As (layer, op).
    forward_passes: int = 0  # Apart from generation and bisection.
    failure: str = ""  # What stopped the patched model.
    reason: str = ""  # Why there is no verdict.
    observations: Observations = field(default_factory=Observations)
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def output_passed(self) -> bool | None:
        return self.output.is_within(self.noise) if self.output and self.noise else None

    @property
    def status(self) -> Status:
        has_fault = any(layer.fault for layer in self.layers)
        if has_fault or self.failure or self.never_ran or self.output_passed is False:
            return "failed"
        return "passed" if self.output_passed and not self.reason else "could_not_run"

    @property
    def speedup(self) -> float | None:
        """Of decoding. None if it was not timed, or was too noisy to compare."""
        before, after = (each and each.tokens_per_second for each in (self.before, self.after))
        return after / before if before and after else None

    @property
    def first_difference(self) -> int | None:
        """The index of the first generated token that differs. Correct code may change it too."""
        if not (self.before and self.after) or self.before.tokens == self.after.tokens:
            return None
        pairs = zip([*self.before.tokens, None], [*self.after.tokens, None])
        return next(at for at, (before, after) in enumerate(pairs) if before != after)

    def __repr__(self) -> str:
        return f"<{self.status}: {self.model} on {self.target}>"
