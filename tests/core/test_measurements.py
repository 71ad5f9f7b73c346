"""When a measurement is a win, a loss or a tie."""

from workbench.core.case import Case
from workbench.core.reports.bench import Measurement, Timing


def test_a_difference_within_the_noise_is_a_tie():
    def outcome(*peer):
        return Measurement(
            Case(), candidate=Timing("", (10,) * 7), peers=(Timing("", peer),)
        ).outcome

    assert outcome(8, 9, 9.5, 11, 12, 13, 14) == outcome(*[10.1] * 7) == "tie"
    assert (outcome(*[12] * 7), outcome(*[8] * 7)) == ("faster", "slower")


STEADY = Timing("eager", (10.0,) * 7)


def test_a_slow_peers_scatter_changes_nothing():
    slow = Timing("slow", (50, 60, 70, 100, 300, 400, 500))
    cell = Measurement(Case(), candidate=Timing("", (5.0,) * 7), peers=(STEADY, slow))
    assert (cell.outcome, cell.speedup) == ("faster", 2)
