"""Promotion and tuning, as production then sees them."""

import json
import multiprocessing
import os
import shutil
import subprocess

import pytest
import torch

import workbench
from conftest import ROOT, corpus, publish_package
from forked_python import python, run_pytest
from workbench.api.promote import plan_promotion
from workbench.cli import main

KERNEL = """\
import time

import torch

import layerops


# A comment that must survive.
@layerops.kernel(supports=lambda x, **_: x.shape[-1] != 5)
def mine(x, slope=1.702, nap=0.0):
    if nap and x.shape == (7, 64):
        time.sleep(nap)
    out = (x.float() * torch.sigmoid(slope * x.float())).to(x.dtype)
    out.nap = nap
    return out
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "kernel.py").write_text(KERNEL)
    (site := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    return publish_package(site)


def promote(candidate="kernel.py:mine", op="quick_gelu", **options):
    return workbench.promote(op, candidate, **{"target": "cpu"} | options)


def in_production(package, *lines):
    script = "import sys, torch, layerops\nwith layerops.record() as calls:\n    " + "\n    ".join(
        lines
    )
    script += "\nassert 'workbench' not in sys.modules\nprint(*(name for _, name in calls))"
    return python("-c", script, cwd=package.parent).split()


def git(package, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", *identity, *words], cwd=package, check=True, capture_output=True)


@pytest.mark.external
def test_a_fresh_process_dispatches_to_a_promoted_kernel(package, capsys):
    promote().assert_passed()
    assert "+# A comment that must survive." in capsys.readouterr().out
    assert (package / "quick_gelu__mine__cpu.py").read_text() == KERNEL
    assert json.loads((package / "quick_gelu.cpu.kernel.json").read_text())["ran_on_real_hardware"]
    assert in_production(package, "layerops.quick_gelu(torch.ones(2, 8))") == ["mine"]
    declined = (
        "torch.ones(2, 5)",
        "torch.ones(2, 8).double()",
        "torch.ones(8, requires_grad=True)",
    )
    assert "mine" not in in_production(package, *(f"layerops.quick_gelu({x})" for x in declined))
    run_pytest(package.parent)


def test_a_fake_check_is_recorded_as_one(package):
    promote(corpus("right_torch", "quick_gelu__in_float32"), target="fake:hpu").assert_passed()
    manifest = json.loads((package / "quick_gelu.hpu.kernel.json").read_text())
    assert (manifest["ran_on_real_hardware"], manifest["checked_on"]) == (False, "fake:hpu")


def test_what_cannot_ship_is_refused_and_nothing_is_written(package):
    assert promote(corpus("wrong_torch", "quick_gelu__wrong_slope")).status != "passed"
    (package.parents[1] / "wrong.py").write_text(KERNEL.replace("1.702", "1.8"))
    assert promote("wrong.py:mine").status == "failed"
    (package.parents[1] / "needy.py").write_text(
        "from kernel import mine as other\nmine = lambda x: other(x)"
    )
    assert "No module named 'kernel'" in str(promote("needy.py:mine"))
    assert not promote(confirm=lambda diff: False)
    with pytest.raises(workbench.UsageError, match="no standalone source"):
        promote(lambda x: x * torch.sigmoid(1.702 * x))
    with pytest.raises(workbench.UsageError, match="would not find"):
        promote(into="json")
    assert [path.name for path in package.glob("*.*")] == ["__init__.py"]


def test_uncommitted_work_is_never_overwritten(package):
    promote()
    shipped = package / "quick_gelu__mine__cpu.py"
    git(package, "init")
    git(package, "add", ".")
    git(package, "commit", "-m", "Promote")
    shipped.write_text(edited := KERNEL + "# Mine.\n")
    (package.parents[1] / "kernel.py").write_text(newer := KERNEL + "# Newer.\n")
    assert "not committed" in str(promote())
    assert shipped.read_text() == edited
    git(package, "commit", "-am", "Edit")
    assert promote() and shipped.read_text() == newer


@pytest.mark.external
@pytest.mark.parametrize("files_before_the_kill", [0, 1, 2])
def test_a_kill_in_the_middle_loses_nothing(package, files_before_the_kill):
    def write_until_killed():
        syncs, fsync = iter(range(files_before_the_kill)), os.fsync
        os.fsync = lambda file: fsync(file) if next(syncs, -1) >= 0 else os.kill(os.getpid(), 9)
        promotion.write()

    promotion = plan_promotion("quick_gelu", "kernel.py:mine", target="cpu")
    writer = multiprocessing.get_context("fork").Process(target=write_until_killed)
    writer.start()
    writer.join()
    assert writer.exitcode == -9
    assert in_production(package, "layerops.quick_gelu(torch.ones(2, 8))") != ["mine"]
    assert promote()


def test_the_command_asks_first(package, monkeypatch):
    command = ["promote", "quick_gelu", "kernel.py:mine", "--target", "cpu"]
    monkeypatch.setattr("sys.stdin.readline", lambda: "\n")
    assert main(command) == 2 and not list(package.glob("*.json"))
    assert main([*command, "--yes"]) == 0


@pytest.mark.idle
def test_production_reads_the_winners_of_a_sweep(package):
    space = {"slope": [1.702, 2.0], "nap": [0.002, 0.02]}
    options = {"target": "cpu", "dtypes": "fp32", "cases": "rows=7 width=64"}
    report = workbench.tune("quick_gelu", "kernel.py:mine", space, **options)
    assert sorted(report.dropped) == ["slope=2.0 nap=0.002", "slope=2.0 nap=0.02"]
    assert [winner.parameters for winner in report.winners] == [{"slope": 1.702, "nap": 0.002}]
    report.save()
    promote()
    naps = "x = torch.ones(9, 70); print(*(layerops.quick_gelu(t).nap for t in (x, x.half())))"
    assert in_production(package, naps) == ["0.002", "0.0", "mine"]


def test_a_sweep_stops_at_its_budget_and_a_fake_target_has_no_winners(package, monkeypatch):
    ticks = iter(range(0, 10**6, 10))
    monkeypatch.setattr(
        "workbench.api.tune.time", type("Clock", (), {"monotonic": lambda: next(ticks)})
    )
    report = workbench.tune(
        "quick_gelu", "kernel.py:mine", {"nap": range(50)}, budget=30, target="meta"
    )
    assert len(report.valid_configs) == 2 and "48 not tried" in str(report)
    with pytest.raises(workbench.UsageError, match="no timings"):
        report.save()
    with pytest.raises(workbench.UsageError, match="keyword argument"):
        workbench.tune("quick_gelu", "kernel.py:mine", {"blokc": [1]}, target="cpu")


@pytest.mark.external
def test_an_own_layers_generated_test_passes(package):
    (package.parents[1] / "layer.py").write_text(
        "def twice(x, *, plus):\n    return 2 * x + plus\n"
    )
    (package.parents[1] / "fast.py").write_text("def added(x, plus):\n    return x + x + plus\n")
    options = {"example": torch.randn(3, 9), "kwargs": {"plus": 1.5}}
    promote("fast.py:added", "layer.py:twice", **options).assert_passed()
    assert promote("fast.py:added", "layer.py:twice", **options)
    assert in_production(package, "layerops.twice(torch.ones(2, 3), plus=1.0)") == ["added"]
    run_pytest(package.parent)


def test_format_1_keeps_opening(package):
    shutil.copytree(ROOT / "tests" / "stored" / "promoted_1", package, dirs_exist_ok=True)
    assert in_production(package, "layerops.quick_gelu(torch.ones(2, 8))") == ["mine"]
