"""A benchmark as text and as a figure, from made-up timings."""

import re

import pytest

import workbench
from workbench.api.bench import BenchReport
from workbench.api.check import CheckReport
from workbench.core.case import Case
from workbench.core.reports.bench import Measurement, Timing
from workbench.core.reports.check import CaseResult
from workbench.views import figures


def report_of(*cells):
    check = CheckReport("op", "mine", "cpu", results=[CaseResult(Case(), "passed")], finished=True)
    return BenchReport("op", "mine", "cpu", False, check, cells=list(cells))


STEADY = Timing("eager", (10.0,) * 7)


@pytest.mark.parametrize(
    ("ours", "peers"),
    [
        (Timing("", (5, 6, 400, 500, 600, 40_000, 90_000)), (STEADY,)),
        (Timing("", (500.0,) * 7, disturbed=5), (STEADY,)),  # Every sample waited alike.
        (STEADY, (Timing("aten", (4, 5, 6, 9, 30, 80, 90)),)),
        (STEADY, (STEADY, Timing("aten", (500.0,) * 7, disturbed=7))),
    ],
)
def test_a_timing_too_noisy_to_compare_has_no_ratio(ours, peers):
    cell = Measurement(Case("float32"), candidate=ours, peers=peers, copy=STEADY, bound=1.0)
    assert (cell.outcome, cell.speedup, cell.is_slowdown) == ("noisy", None, False)
    text = str(report := report_of(cell))
    assert report.speedup is None and "too noisy to compare" in text
    assert not re.search(r"\dx|tie|±\d{3}", text)


def test_a_crossover_is_where_the_lead_changes_and_a_tie_is_none():
    def cell(size, ours, theirs):
        timings = Timing("", (ours,) * 7), (Timing("gloo", (theirs,) * 7),)
        return Measurement(workbench.Case("float32"), size, 0, *timings)

    cells = [cell(1024, 1, 2), cell(2048, 2.01, 2), cell(4096, 2, 3), cell(8192, 9, 4)]
    verdict = workbench.CheckReport("all_reduce", "mine", "cpu", world_size=2)
    report = BenchReport("all_reduce", "mine", "cpu", False, verdict, cells=cells)
    assert "gloo overtakes mine between 4 KiB and 8 KiB" in str(report)
    [band] = figures.time_by_size(report)["layout"]["shapes"]
    assert (band["x0"], band["x1"]) == (4096, 8192)
