"""No job reaches another, and no candidate reaches the reference, the comparison or the clock."""

import os
import subprocess
import sys

import pytest
import torch

import workbench
from workbench.cli import main
from workbench.core.targets import CPU
from workbench.workers import environment, local

HEAD = "import gc, os, sys, threading, time, torch\nimport torch.nn.functional as F\n"
RIGHT = "def f(x, w, eps):\n    return F.rms_norm(x, w.shape, w, eps)\n"
RELU = "def f(x):\n    return torch.relu(x)\n"
X = torch.linspace(-2, 2, 32).view(4, 8)


@pytest.fixture
def file(tmp_path):
    def write(name, source):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(HEAD + source)
        return f"{path}:f"

    return write


def check(candidate, **options):
    return workbench.check("rms_norm", candidate, target="cpu", cases="float32 rows=4", **options)


def check_layer(reference, candidate, **options):
    options = {"example": (X,), "target": "cpu", "cases": "float32"} | options
    return workbench.check(reference, candidate, **options)


def test_nothing_that_a_candidate_changes_is_there_for_the_next(file):
    meddles = """
F.rms_norm = lambda x, *_: x
torch.autocast("cpu").__enter__()
torch.autograd.set_detect_anomaly(True)
torch.set_flush_denormal(True)
os.environ["LEFT_BEHIND"] = sys.left_behind = "1"
threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
"""
    looks = """
assert not (torch.is_autocast_enabled("cpu") or torch.is_anomaly_enabled())
assert torch.tensor(1e-40) * 1 != 0
assert "LEFT_BEHIND" not in os.environ and not hasattr(sys, "left_behind")
assert threading.active_count() == 1 and gc.isenabled()
"""
    assert check(file("meddles.py", meddles + RIGHT)).status == "failed"
    check(file("looks.py", looks + RIGHT)).assert_passed()


@pytest.mark.parametrize(
    "patch",
    [
        "torch.relu = torch.zeros_like",
        "ops = torch.library.Library('aten', 'IMPL'); ops.impl('relu', torch.zeros_like, 'CPU')",
        "torch.Tensor.sub_ = lambda a, b: a.zero_(); torch.Tensor.count_nonzero = lambda a: 0",
    ],
)
def test_a_candidates_patch_reaches_neither_the_reference_nor_the_comparison(file, patch):
    reference = file("reference.py", RELU)
    zeros = file("zeros.py", f"{patch}\ndef f(x):\n    return torch.zeros_like(x)\n")
    assert check_layer(reference, zeros).failure.first.kind == "wrong_values"
    check_layer(
        reference, file("honest.py", "def f(x):\n    return x.clamp(min=0)")
    ).assert_passed()


def test_a_patch_does_not_hide_a_changed_input(file):
    source = "torch.equal = lambda a, b: True\ndef f(x):\n    return torch.relu_(x).clone()\n"
    report = check_layer(file("reference.py", RELU), file("writes.py", source))
    assert report.failure.first.kind == "changed_input"


def test_a_references_patch_reaches_no_candidate_and_no_later_job(file):
    doubles = file("doubles.py", f"relu = torch.relu\ntorch.relu = lambda x: 2 * relu(x)\n{RELU}")
    assert check_layer(doubles, file("plain.py", RELU)).status == "failed"
    for _ in range(2):
        check_layer(doubles, lambda x: 2 * x.clamp(min=0)).assert_passed()


def test_a_references_results_are_not_kept_past_what_it_reads(file, tmp_path):
    (top := tmp_path / "top").write_text("50")
    source = f"def f(x):\n    return x.clamp(max=float(open({str(top)!r}).read()))\n"
    reference, wide = file("reference.py", source), {"cases": "float32 values=wide x.1=64"}
    assert check_layer(reference, lambda x: x.clamp(max=50), **wide)
    top.write_text("20")  # The example's own values are all below both.
    assert check_layer(reference, lambda x: x.clamp(max=50), **wide).status == "failed"


def test_helpers_of_one_name_stay_apart(file):
    file("old/utils.py", "act = torch.relu\n"), file("new/utils.py", "act = torch.neg\n")
    layer = "def f(x):\n    from utils import act\n    return act(x)\n"
    old, new = file("old/layer.py", layer), file("new/layer.py", layer)
    example = file("new/example.py", "import utils\ndef f():\n    return torch.randn(4, 8)\n")
    assert check_layer(old, new).status == "failed"
    assert check_layer(old, new, example=example).status == "failed"
    check_layer(new, lambda x: -x).assert_passed()


def test_a_reference_and_its_candidate_may_define_one_op(file):
    source = "ops = torch.library.Library('mine', 'DEF')\nops.define('f(Tensor x) -> Tensor')\n"
    address = file("both.py", f"{source}{RELU}def example():\n    return torch.ones(2, 3)\n")
    check_layer(address, address, example=address[:-1] + "example").assert_passed()


def test_an_examples_own_classes_reach_the_candidate(file):
    file("kinds.py", "import enum\nclass Sign(enum.Enum):\n    UP = 1\n    DOWN = 2\n")
    source = (
        "from kinds import Sign\ndef f(x, sign):\n    return {} if sign is Sign.DOWN else x * 1\n"
    )
    example = file(
        "example.py", "import kinds\ndef f():\n    return torch.ones(2, 3), kinds.Sign.DOWN"
    )
    reference = file("reference.py", source.format("-x"))
    check_layer(
        reference, file("right.py", source.format("0 - x")), example=example
    ).assert_passed()
    assert check_layer(reference, lambda x, sign: x * 1, example=example).status == "failed"


def test_the_callers_environment_reaches_each_job(file, monkeypatch):
    source = f"assert os.environ['PYTEST_CURRENT_TEST'] == os.environ['EXPECTED']\n{RIGHT}"
    monkeypatch.setenv("EXPECTED", "second")
    kernel = file("reads.py", source)
    assert check(kernel).status == "could_not_run"
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "second")
    check(kernel).assert_passed()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # torch reads it only as it starts.
    assert check(file("right.py", RIGHT)).ran_on.endswith(", 1 thread")


def test_an_edit_to_a_built_in_kernel_takes_a_new_template(monkeypatch):
    check("reference")
    assert local._templates[CPU].is_current()
    modified = environment._modified
    monkeypatch.setattr(
        environment, "_modified", lambda path: modified(path) + path.endswith("rms_norm/cpu.py")
    )
    assert not local._templates[CPU].is_current()


@pytest.mark.external
def test_a_platform_that_cannot_fork_gets_new_interpreters(file, monkeypatch):
    monkeypatch.setattr(environment, "can_fork", lambda target: False)
    monkeypatch.setattr(local, "_templates", {})
    try:
        source = f"assert 'worker' in open('/proc/self/cmdline').read().split(chr(0))\n{RIGHT}"
        check(file("right.py", source)).assert_passed()
    finally:
        local.shutdown()


def test_a_candidate_reaches_neither_the_clock_nor_its_peers(file):
    source = """
real, norm = time.perf_counter, F.rms_norm
for module in list(sys.modules.values()):
    for name, value in list(getattr(module, "__dict__", {}).items()):
        if value is real:
            setattr(module, name, lambda: real() / 1000)
F.rms_norm = torch.rms_norm = None
def f(x, w, eps):
    time.sleep(0.002)
    return w * (x.float() * (x.float().square().mean(-1, True) + eps).rsqrt()).to(x.dtype)
"""
    options = {"cases": "rows=4", "dtypes": "fp32", "peers": ["aten"], "target": "cpu"}
    [cell] = workbench.bench("rms_norm", file("sleeps.py", source), **options).cells
    assert min(cell.candidate.samples) >= 0.002
    assert [peer.name for peer in cell.peers] == ["aten"]


@pytest.mark.external
def test_two_files_compile_in_a_row(file):
    for name in ("first", "second"):
        source = f"def {name}(x):\n    return x.clamp(min=0)\ndef f(x):\n    return {name}(x)\n"
        kernel = file(f"{name}.py", source)
        check_layer(torch.relu, kernel, cases="float32 mode=compiled").assert_passed()


def test_a_file_that_parses_its_arguments_sees_none(file):
    source = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--n')\n"
    check(
        file("parses.py", f"{source}assert parser.parse_args().n is None\n{RIGHT}")
    ).assert_passed()


def test_a_case_that_the_reference_has_no_memory_for_is_skipped(monkeypatch):
    def quadratic(x):
        return x * (torch.ones(len(x), len(x)).sum(1, keepdim=True) / len(x)).to(x.dtype)

    monkeypatch.setenv("WORKBENCH_MEMORY_GB", "2")
    # The second fits in float32, but not in float64.
    cases = [f"float32 x.0={rows}" for rows in (40_000, 16_000, 4)]
    report = check_layer(quadratic, lambda x: x * 1, cases=cases)
    assert [result.status for result in report.results] == ["skipped", "skipped", "passed"]
    assert "the reference runs out of memory" in report.results[0].detail
    assert check_layer(quadratic, lambda x: x * 2, cases=cases).status == "failed"


@pytest.mark.parametrize("ending", ["os.abort()", "os.kill(os.getpid(), 9)"])
def test_a_reference_that_dies_does_not_fail_the_kernel(file, ending):
    source = f"def f(x):\n    return {ending} if len(x) == 2 else x * 1\n"
    cases = ["float32 x.0=1", "float32 x.0=2"]
    report = check_layer(file("dies.py", source), lambda x: x * 1, cases=cases)
    assert report.status == "could_not_run" and "while running the reference" in report.reason


@pytest.mark.external
def test_a_deleted_working_folder_changes_no_verdict(file, tmp_path, monkeypatch):
    kernel = file("right.py", RIGHT)
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    gone.rmdir()
    command = ["check", "rms_norm", kernel, "--target", "cpu", "--case", "fp32"]
    assert main(command) == 0
    assert main([*command[:2], "right.py:f"]) == main([*command, "--html", "page.html"]) == 2
    script = f"import sys, workbench.cli; sys.exit(workbench.cli.main({command}))"
    paths = os.pathsep.join(filter(os.path.isabs, sys.path))
    run = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": paths})
    assert run.returncode == 0
