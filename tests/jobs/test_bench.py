import os
import subprocess
import sys
import time

import pytest
import torch

import workbench
from conftest import corpus

QUICK = {"target": "cpu", "dtypes": "bf16", "peers": ["eager", "aten"]}


def test_a_report_has_peers_spread_and_a_roofline():
    report = workbench.bench("rms_norm", cases=["rows=3", "rows=64 width=1024"], **QUICK)
    report.assert_passed()
    cell = report.cells[1]
    assert [peer.name for peer in cell.peers] == ["eager", "aten"]
    assert len(cell.candidate.samples) == len(cell.peers[0].samples) >= 7
    assert cell.is_noisy or cell.speedup == cell.fastest_peer.median / cell.candidate.median
    assert cell.bytes == (2 * 64 + 1) * 1024 * 2 and cell.bound >= cell.copy.median
    assert report.first_call > 0 and " thread" in str(report)
    assert report.to_dict()["cells"][1]["outcome"] in ("faster", "tie", "slower", "noisy")


def test_production_allocates_only_its_output():
    ours, eager = (
        workbench.bench("rms_norm", name, cases="rows=64", **QUICK).cells[0]
        for name in ("production", "reference")
    )
    assert ours.peak_bytes == 64 * 576 * 2 < eager.peak_bytes
    assert any(step.name.startswith("aten::") and step.seconds > 0 for step in eager.profile)


def test_the_time_is_the_candidates_own():
    def sleeps(x):
        time.sleep(0.003)
        return x * torch.sigmoid(1.702 * x)

    assert (
        workbench.bench("quick_gelu", sleeps, cases="rows=1", **QUICK).cells[0].candidate.median
        >= 0.003
    )


def test_a_failing_kernel_wins_nothing():
    faulty = corpus("wrong_torch", "rms_norm__truncates_bfloat16")
    report = workbench.bench("rms_norm", faulty, cases="rows=2", **QUICK)
    assert (report.status, report.speedup) == ("failed", None)
    assert "failing" in str(report)


def test_a_kernel_wrong_only_on_a_timed_input_wins_nothing():
    def cheats(x):
        return x if x.shape == (777, 333) else x * torch.sigmoid(1.702 * x)

    report = workbench.bench("quick_gelu", cheats, cases="rows=777 width=333", **QUICK)
    assert report.check.passed and (report.status, report.speedup) == ("failed", None)


@pytest.mark.external
def test_a_users_module_is_timed_beside_eager_and_compiled():
    layer = torch.nn.LayerNorm(64)
    report = workbench.bench(layer, layer, example=torch.randn(8, 64), target="cpu", cases="")
    assert [peer.name for peer in report.cells[0].peers] == ["eager", "torch.compile"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how long a thread waited")
def test_a_kernel_that_has_to_wait_for_its_core_gets_no_ratio():
    def crowded(x):
        if not hasattr(sys, "crowd"):  # Others on its own core, as on a busy machine.
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            sys.crowd = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
        start = time.thread_time()
        while x.shape == (3, 5) and time.thread_time() - start < 0.01:
            pass
        return x * torch.sigmoid(1.702 * x)

    options = {"target": "cpu", "dtypes": "fp32", "cases": "rows=3 width=5"}
    verdict = workbench.check("quick_gelu", "reference", **options)
    report = workbench.bench("quick_gelu", crowded, peers="eager", verdict=verdict, **options)
    assert (report.cells[0].outcome, report.speedup) == ("noisy", None)
    assert "had to wait for a core" in str(report)
