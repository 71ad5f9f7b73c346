"""What production makes of the tables that tuning leaves."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import layerops
import workbench
from layerops.dispatch import documents, tuning_tables
from promoted_package import MANIFEST, SOURCE, TABLE, X, edit, ran, restart, ship, sweep, winner
from promoted_package import package as package
from promoted_package import stored as stored
from workbench.api import tune
from workbench.api.tune import TuneReport
from workbench.jobs.promote import destination

TUNABLE = """\
import torch


def mine(x, block=0):
    out = x * torch.sigmoid(1.702 * x)
    out.block = block + 0
    return out
"""


def block_at(width):
    return ran(layerops.quick_gelu, torch.ones(2, width))[0].block


@pytest.mark.parametrize("bad", [None, {"sizes": "2"}, {"parameters": {"block": "many"}}])
def test_a_bad_table_costs_only_the_tuning(stored, bad, caplog):
    path = sweep(ship(stored, TUNABLE), winner(3, 7)).save()
    edit(path, winners=bad and [json.loads(path.read_text())["winners"][-1] | bad])
    assert (block_at(3), block_at(3)) == (0, 0)
    assert len(caplog.messages) == 1 and "is left out" in caplog.text


def test_a_bad_table_of_a_built_in_kernel(package, caplog):
    TuneReport("quick_gelu", "numba", "cpu", "", 1, winners=[winner(3, 7)]).save()
    assert ran(layerops.quick_gelu, X)[1] == "numba" and "{'block': 7}" in caplog.text


def test_near_widths_keep_their_own_winners(stored):
    sweep(ship(stored, TUNABLE), winner(576, 1), winner(1001, 2)).save()
    assert [block_at(width) for width in (576, 1001, 600, 900)] == [1, 2, 1, 2]
    assert tuning_tables.sizes_of((X, True)) != tuning_tables.sizes_of((X, False))
    assert tuning_tables.sizes_of((torch.ones(4, 1, 8),)) != tuning_tables.sizes_of(
        (torch.ones(1, 4, 8),)
    )


def test_winners_for_an_edit_leave_those_of_production(stored):
    sweep(ship(stored, TUNABLE), winner(3, 1)).save()
    report = sweep(
        hashlib.sha256((edited := f"{TUNABLE}# Edit\n").encode()).hexdigest(), winner(3, 2)
    )
    report.save()
    assert block_at(3) == 1 and "once this exact source is promoted" in str(report)
    (stored / SOURCE).write_text(edited)
    edit(stored / MANIFEST, digest=report.digest)
    restart()
    assert block_at(3) == 2


def test_saves_at_once_all_land(stored):
    digest, barrier = ship(stored, TUNABLE), threading.Barrier(8)

    def save(width):
        barrier.wait()
        sweep(digest, winner(width, width)).save()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(save, widths := range(1, 9)))
    assert list(map(block_at, widths)) == list(widths)


def test_a_table_that_cannot_be_read_is_not_replaced(stored):
    (stored / TABLE).write_text("<<<<<<< HEAD")
    with pytest.raises(workbench.UsageError, match="fix or remove it"):
        sweep("", winner(3, 1)).save()
    assert (stored / TABLE).read_text() == "<<<<<<< HEAD"


@pytest.mark.parametrize("quiet", [[], [winner(8, 1)]])
def test_a_noisy_timing_wins_nothing(package, monkeypatch, quiet):
    noisy = winner(9, 2, is_noisy=True)
    monkeypatch.setattr(tune, "check", lambda *_, **__: SimpleNamespace(passed=True))
    monkeypatch.setattr(tune, "_winners", lambda *_: [*quiet, noisy])
    report = workbench.tune("quick_gelu", "numba", {"block": [1, 2]}, target="cpu")
    assert report.winners == quiet and report.passed == bool(quiet)
    assert "too noisy" in report.reason and "width=9" in str(report)
    report.winners.append(noisy)
    if quiet:
        assert [each["sizes"] for each in json.loads(report.save().read_text())["winners"]] == [
            [2, 8]
        ]
    else:
        with pytest.raises(workbench.UsageError, match="too noisy"):
            report.save()


def test_the_workbench_writes_the_newest_formats_that_production_reads():
    assert destination.FORMATS == documents._NEWEST_FORMATS
