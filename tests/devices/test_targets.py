"""How a target is chosen, and what `meta` and the fake ones may report."""

import sys

import pytest
import torch

import workbench

FEW = {"cases": ["", "layout=sliced"]}


def gelu(x):
    return (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype)


def on(target, candidate, **options):
    return workbench.check("quick_gelu", candidate, target=target, **FEW | options)


def test_a_package_can_publish_a_device(tmp_path, monkeypatch):
    (tmp_path / "npu_fake.py").write_text("import workbench\nNPU = workbench.FakeDevice('npu')\n")
    (metadata := tmp_path / "npu_fake-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: npu_fake\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[workbench.devices]\nnpu = npu_fake:NPU\n")
    monkeypatch.syspath_prepend(tmp_path)
    on("fake:npu", gelu).assert_passed()


def test_meta_checks_shapes_dtypes_and_strides_at_any_size():
    on("meta", gelu, cases=None).assert_passed()
    on("meta", gelu, cases="rows=1_000_000_000 width=100_000").assert_passed()
    assert on("meta", lambda x: x[:1]).failure.first.kind == "wrong_shape"
    assert on("meta", lambda x: x.float()).failure.first.kind == "wrong_dtype"
    assert on("meta", lambda x: x.T.contiguous().T).failure.first.kind == "wrong_strides"
    for needs_values in (lambda x: x * x.max().item(), lambda x: x.data_ptr(), lambda x: x[x > 0]):
        assert on("meta", needs_values).status == "could_not_run"


def test_fake_mode_is_only_ever_asked_for(monkeypatch):
    assert not workbench.check("quick_gelu", gelu, **FEW).target.startswith("fake")
    monkeypatch.setenv("WORKBENCH_TARGET", "fake:hpu")
    assert workbench.check("quick_gelu", gelu, **FEW).target == "fake:hpu"


@pytest.mark.parametrize("target", ["fake:cuda", "fake:hpu", "meta"])
def test_no_fake_report_has_a_time_and_this_process_is_unchanged(target):
    before = torch.cuda.is_available(), list(sys.meta_path), torch.compile
    report = workbench.bench("quick_gelu", gelu, target=target, cases="rows=4", dtypes="fp16")
    report.assert_passed()
    assert (report.first_call, report.speedup, report.cells[0].candidate) == (None, None, None)
    assert "no timings" in str(report)
    assert report.cells[0].bound == (2 * 4 * 576 * 2 / 3.35e12 if target == "fake:cuda" else None)
    assert before == (torch.cuda.is_available(), sys.meta_path, torch.compile)
    assert not hasattr(torch, "hpu") and "habana_frameworks" not in sys.modules
