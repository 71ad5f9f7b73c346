"""What a benchmark measured, as plain data. Times are in seconds for one call."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import Literal

from workbench.core.case import Case
from workbench.core.reports.base import Report, Status
from workbench.core.reports.check import CheckData

LEAST_NOISE = 0.03
_LEAST_SLOWDOWN = 1.05
_MOST_UNCERTAINTY = 0.25


@dataclass(frozen=True)
class Timing:
    name: str
    samples: tuple[float, ...]  # One from each round, so that two timings pair up.
    disturbed: int = 0  # How many were taken while its threads had to wait for a core.

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, as a share of the median."""
        low, _, high = statistics.quantiles(self.samples, n=4)
        return (high - low) / 2 / self.median

    @property
    def is_disturbed(self) -> bool:
        return 2 * self.disturbed > len(self.samples)

    @property
    def is_noisy(self) -> bool:
        """By the notch of a box plot, which is about the median's 95% confidence interval."""
        notch = 1.58 * 2 * self.spread / len(self.samples) ** 0.5
        return self.is_disturbed or notch > _MOST_UNCERTAINTY

    def speedup_range(self, peer: "Timing") -> tuple[float, float]:
        """The quartiles of the rounds' own ratios."""
        ratios = [theirs / ours for theirs, ours in zip(peer.samples, self.samples)]
        low, _, high = statistics.quantiles(ratios, n=4)
        return low, high

    def is_tied_with(self, peer: "Timing") -> bool:
        low, high = self.speedup_range(peer)
        return low <= 1 <= high or abs(peer.median / self.median - 1) < LEAST_NOISE


def has_a_clear_best(timings: Collection[Timing]) -> bool:
    """One that was disturbed might be the fastest, and so might one whose samples scatter."""
    best = min(timing.median for timing in timings)
    return not any(t.is_disturbed or (t.is_noisy and min(t.samples) <= best) for t in timings)


@dataclass(frozen=True)
class Step:
    """A torch op or device kernel in one profiled call."""

    name: str
    calls: int
    seconds: float


@dataclass(frozen=True)
class Measurement:
    """One input. On a fake GPU there is only a `bound`, from the chip's published rates."""

    case: Case
    bytes: int = 0
    flops: int = 0
    candidate: Timing | None = None
    peers: tuple[Timing, ...] = ()
    copy: Timing | None = None  # Of as many bytes, into a buffer that exists.
    bound: float | None = None
    fault: str = ""  # What is wrong with the candidate's result, if anything.
    left_out: dict[str, str] = field(default_factory=dict)  # What was not timed, and why.
    peak_bytes: int | None = None  # That one call takes from torch, its output included.
    profile: tuple[Step, ...] = ()
    ran_on: str = ""  # With its peers. On a cluster, another measurement may have run elsewhere.

    @property
    def fastest_peer(self) -> Timing | None:
        return min(self.peers, key=lambda peer: peer.median, default=None)

    @property
    def is_noisy(self) -> bool:
        """Too noisy to compare, so it has no speed-up."""
        ours, peer = self.candidate, self.fastest_peer
        if not (ours and peer):
            return bool(ours and ours.is_noisy)
        gap = max(ours.median, peer.median) / min(ours.median, peer.median) - 1
        is_false_tie = gap > _MOST_UNCERTAINTY and ours.is_tied_with(peer)
        return ours.is_noisy or not has_a_clear_best(self.peers) or is_false_tie

    @property
    def speedup(self) -> float | None:
        peer = self.fastest_peer
        if not (peer and self.candidate) or self.fault or self.is_noisy:
            return None
        return peer.median / self.candidate.median

    @property
    def outcome(self) -> Literal["faster", "tie", "slower", "noisy"] | None:
        if self.is_noisy and not self.fault:
            return "noisy"
        if not (self.speedup and self.candidate and self.fastest_peer):
            return None
        if self.candidate.is_tied_with(self.fastest_peer):
            return "tie"
        return "faster" if self.speedup > 1 else "slower"

    @property
    def is_slowdown(self) -> bool:
        """Stricter than "slower", since it can block a merge: it must hold in 3 rounds of 4."""
        ours, peer = self.candidate, self.fastest_peer
        if not (ours and peer) or self.is_noisy:
            return False
        return peer.speedup_range(ours)[0] > _LEAST_SLOWDOWN

    @property
    def roofline_share(self) -> float | None:
        if not (self.bound and self.candidate) or self.candidate.is_noisy:
            return None
        return None if self.copy and self.copy.is_noisy else self.bound / self.candidate.median


@dataclass(frozen=True)
class Crossover:
    """Two neighbouring sizes, between which one implementation overtakes another."""

    dtype: str
    below: int
    above: int
    faster_below: str
    faster_above: str


@dataclass(repr=False)
class BenchData(Report):
    op: str
    candidate: str
    target: str
    is_fake: bool
    check: CheckData
    ran_on: str = ""
    planned: int = 0
    cells: list[Measurement] = field(default_factory=list)
    first_call: float | None = None  # In its worker, with whatever that had to load or compile.
    reason: str = ""
    against: str | None = None  # A revision, whose version of the kernel is the one peer.

    @property
    def has_slowed(self) -> bool:
        return self.against is not None and any(each.is_slowdown for each in self.cells)

    @property
    def status(self) -> Status:
        if self.check.failure or any(each.fault for each in self.cells) or self.has_slowed:
            return "failed"
        is_measured = self.is_fake or any(each.candidate for each in self.cells)
        is_complete = self.check.passed and is_measured and not self.reason
        return "passed" if is_complete else "could_not_run"

    @property
    def speedup(self) -> float | None:
        """The geometric mean over the fastest peers. None if it fails, or was mostly too noisy."""
        speedups = [each.speedup for each in self.cells if each.speedup]
        is_reliable = len(speedups) > sum(each.is_noisy for each in self.cells)
        return statistics.geometric_mean(speedups) if is_reliable and self.passed else None

    def curves(self, dtype: str) -> dict[str, dict[int, Timing]]:
        """For the candidate and each peer, its timing at each size in bytes."""
        found: dict[str, dict[int, Timing]] = {}
        for measurement in sorted(self.cells, key=lambda measurement: measurement.bytes):
            if measurement.candidate and measurement.case.dtype == dtype:
                found.setdefault(self.candidate, {})[measurement.bytes] = measurement.candidate
                for peer in measurement.peers:
                    found.setdefault(peer.name, {}).setdefault(measurement.bytes, peer)
        return found

    def crossovers(self) -> list[Crossover]:
        """Sizes with a tie or with noisy timings are skipped."""
        found = []
        for dtype in dict.fromkeys(measurement.case.dtype for measurement in self.cells):
            for (one, ours), (other, theirs) in combinations(self.curves(dtype).items(), 2):
                winners = [
                    (size, one if ours[size].median < theirs[size].median else other)
                    for size in ours
                    if size in theirs
                    and Measurement(Case(), candidate=ours[size], peers=(theirs[size],)).outcome
                    in ("faster", "slower")
                ]
                for (below, before), (above, after) in pairwise(winners):
                    found += [Crossover(dtype, below, above, before, after)] * (before != after)
        return found

    def __repr__(self) -> str:
        return f"<bench {self.status}: {self.candidate} as {self.op} on {self.target}>"
