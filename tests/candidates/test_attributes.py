"""What a user sets on their own modules is part of the candidate."""

import functools
import importlib
import sys

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell

import workbench
from workbench.candidates.capture import freeze

HELPER = """\
import math, threading, types, torch

SLOPE = 1.702
ROOT = math.sqrt(1.0)
ONE = torch.ones(1)
OPTIONS = {"scale": 1.0}
config = types.SimpleNamespace(scale=1.0)
gate = torch.sigmoid
lock = threading.Lock()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Settings:
    scale = 1.0


def scale():
    with lock:
        return ROOT * ONE.item() * OPTIONS["scale"] * config.scale * Settings.scale


def f(x):
    return x * gate(SLOPE * x) * scale() * torch.ones(1, device=DEVICE)
"""


@pytest.fixture
def helper(tmp_path, monkeypatch):
    (tmp_path / "helper.py").write_text(HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("helper")
    del sys.modules["helper"]


def by_source(x):
    import helper

    return helper.f(x)


def check(candidate, target="cpu"):
    return workbench.check("quick_gelu", candidate, target=target, cases="float32")


def wrap(helper):
    notebook = {"__name__": "__main__"}
    exec("def doubled(f):\n    return lambda: 2 * f()", notebook)
    helper.scale = functools.wraps(helper.scale)(notebook["doubled"](lambda: 1.0))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("helper.SLOPE = 2.0", "SLOPE"),
        ("helper.ROOT = 2.0", "ROOT"),
        ("helper.ONE.add_(1)", "ONE"),
        ("helper.OPTIONS['scale'] = 2.0", "OPTIONS"),
        ("helper.config.scale = 2.0", "config"),
        ("helper.Settings.scale = 2.0", "Settings.scale"),
        ("helper.gate = torch.tanh", "gate"),
        ("helper.scale = lambda: 2.0", "scale"),
        ("wrap(helper)", "scale"),
    ],
)
def test_a_setting_reaches_the_worker(helper, change, name):
    candidates = by_source, lambda x: helper.f(x)
    before = [freeze(each) for each in candidates]
    exec(change, {"helper": helper, "torch": torch, "wrap": wrap})
    for candidate, earlier in zip(candidates, before):
        report = check(candidate)
        assert (report.status, report.observations.attributes) == ("failed", [f"helper.{name}"])
        assert f"helper.{name}" in str(report) and freeze(candidate).digest != earlier.digest
    with pytest.raises(AssertionError, match="FAILED"):
        exec(f"{check(by_source).failure.test}\ntest_by_source()", {})


def test_an_untouched_module_is_imported_as_the_target_would_import_it(helper):
    pytest.importorskip("triton")
    assert freeze(by_source).digest == freeze(by_source).digest
    for target in ("cpu", "fake:cuda"):
        report = check(by_source, target)
        assert report.passed and not report.observations.attributes, report
    helper.SLOPE = 2.0
    assert check(by_source, "fake:cuda").observations.attributes == ["helper.SLOPE"]


def test_an_edit_counts_with_no_reload_and_a_file_is_read_afresh(helper, tmp_path):
    assert check(by_source)
    (tmp_path / "helper.py").write_text(HELPER.replace("1.702", "2.0"))
    assert check(by_source).status == "failed"
    helper.SLOPE = 1.7020001
    assert check(by_source) and not check(f"{tmp_path}/helper.py:f")


def test_a_script_is_not_exported_without_a_setting(helper, tmp_path):
    helper.SLOPE = 2.0
    with pytest.raises(workbench.UsageError, match=r"helper\.SLOPE"):
        workbench.export_case("quick_gelu", by_source, "fp32", tmp_path / "case.py", target="cpu")


CELL = """\
import math, torch

class Settings:
    slope = math.sqrt(1.702**2)

    def __init__(self):
        pass

class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * torch.sigmoid(Settings.slope * x)

def mine(x):
    return Gate.apply(x)
"""


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ("Settings.slope = 2.0", ["Settings.slope"]),
        ("def forward(_, x): return -x\nGate.forward = staticmethod(forward)", []),
    ],
)
def test_a_change_to_a_notebooks_class_reaches_the_worker(change, names):
    shell = InteractiveShell.instance()
    try:
        shell.run_cell(CELL, store_history=True)
        report = check(mine := shell.user_ns["mine"])
        assert report.passed and not report.observations.attributes and freeze(mine).source
        shell.run_cell(change, store_history=True)
        report = check(mine)
        assert (report.status, report.observations.attributes) == ("failed", names)
    finally:
        shell.reset()


def test_a_setting_counts_when_the_modules_folder_is_inside_another_on_the_path(
    helper, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path.parent)  # As a project's root is, beside its `src`.
    helper.SLOPE = 2.0
    report = check(by_source)
    assert (report.status, report.observations.attributes) == ("failed", ["helper.SLOPE"])
