"""A failure's test and an exported case run the kernel, and nothing else of the user's."""

import shutil
import sys
from functools import partial

import pytest
import torch

import workbench
from conftest import corpus
from forked_python import python, run_pytest
from workbench.cli import main

SCRIPT = """\
import pathlib, torch, workbench
from sibling import slope

def mine(x):
    return x * torch.sigmoid(slope() * x)

with open(pathlib.Path(__file__).with_name("runs"), "a") as log:
    log.write("ran ")
report = workbench.check("quick_gelu", mine, cases="float32", target="cpu")
print(report.failure.test)
"""
IN_A_PACKAGE = '''\
"""A kernel."""
from __future__ import annotations

import torch

from . import sibling


def mine(x):
    from .sibling import slope

    return x * torch.sigmoid(slope() * x) + 0 * sibling.slope()


if __name__ == "__main__":
    raise SystemExit("the main block ran")
'''


def run_test(text):
    exec(f"{text}\ntest_mine()", {"__name__": "test_mine"})


@pytest.mark.external
def test_a_scripts_failure_is_shown_again_without_running_the_script(tmp_path, monkeypatch):
    (tmp_path / "sibling.py").write_text("def slope():\n    return 2.0\n")
    (tmp_path / "script.py").write_text(SCRIPT)
    test = python(tmp_path / "script.py")
    (saved := tmp_path / "elsewhere" / "test_mine.py").parent.mkdir()
    saved.write_text(test)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(AssertionError, match="FAILED"):
        exec(compile(f"{test}\ntest_mine()", str(saved), "exec"), {"__name__": "test_mine"})
    del sys.modules["sibling"]
    assert (tmp_path / "runs").read_text() == "ran "


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "source" / "pack").mkdir(parents=True)
    (folder / "sibling.py").write_text("def slope():\n    return 2.0\n")
    (folder / "kernel.py").write_text(IN_A_PACKAGE)
    monkeypatch.syspath_prepend(folder.parent)
    yield folder
    for name in [name for name in sys.modules if name.partition(".")[0] == "pack"]:
        del sys.modules[name]


@pytest.mark.parametrize(("has_init", "by_address"), [(True, True), (True, False), (False, False)])
def test_relative_imports_work_in_a_test_and_in_a_script(package, tmp_path, has_init, by_address):
    if has_init:
        (package / "__init__.py").touch()
    from pack.kernel import mine

    candidate = f"{package}/kernel.py:mine" if by_address else mine
    test = workbench.check("quick_gelu", candidate, cases="float32", target="cpu").failure.test
    with pytest.raises(AssertionError, match="FAILED"):
        run_test(test)
    script = tmp_path / "case.py"
    workbench.export_case("quick_gelu", candidate, "bf16 rows=1 width=2", script, target="cpu")
    if has_init:
        (package / "sibling.py").write_text("def slope():\n    return 1.702\n")
        run_test(test)
    shutil.rmtree(package)
    assert "torch.bfloat16" in python(script)


# Runs the script where the workbench cannot be imported, and shows what the op is given.
WATCHING = """
import runpy, sys, layerops

def watched(x, *rest, op=layerops.rms_norm):
    print("given", x.stride(), x.dtype)
    return op(x, *rest)

sys.modules["workbench"], layerops.rms_norm = None, watched
runpy.run_path("case.py", run_name="__main__")
"""


@pytest.mark.parametrize("candidate", ["production", "mine.py:mine"])
def test_an_exported_case_runs_without_the_workbench(candidate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import layerops\ndef mine(x, weight, eps):\n    return layerops.rms_norm(x, weight, eps)\n"
    )
    command = ["export-case", "rms_norm", candidate, "bf16 rows=2 width=5 layout=sliced", "case.py"]
    assert main([*command, "--target", "cpu"]) == 0
    assert "workbench" not in (tmp_path / "case.py").read_text()
    given, result = python("-c", WATCHING).split("\n", 1)
    assert given == "given (21, 1) torch.bfloat16" and "dtype=torch.bfloat16" in result
    assert main(command) == 2


@pytest.mark.external
def test_the_tests_that_it_writes_fail_for_the_same_reason(tmp_path):
    check = partial(workbench.check, target="cpu")
    reports = [
        check("rms_norm", corpus("wrong_torch", "rms_norm__truncates_bfloat16")),
        check("rms_norm", corpus("more_wrong", "rms_norm__remembers_its_first_weight")),
        check(torch.nn.GELU(), torch.nn.GELU("tanh"), example=torch.randn(4, 9)),
    ]
    for index, report in enumerate(reports):
        (tmp_path / f"test_{index}.py").write_text(report.failure.test)
    printed = run_pytest(tmp_path, "--tb=long", status=1)
    assert "3 failed" in printed
    assert printed.count("E       AssertionError: FAILED") == 3
