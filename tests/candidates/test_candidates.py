"""Every way to name a candidate, and every way to get it wrong."""

import json
import subprocess
import sys

import cloudpickle
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell

import workbench
from conftest import CORRECT
from layerops.dispatch.traits import KernelTraits
from workbench.candidates import cells, pickling
from workbench.candidates.capture import freeze
from workbench.candidates.dependencies import innermost_function
from workbench.candidates.snapshot import Snapshot
from workbench.cli import main


def check(candidate):
    return workbench.check("quick_gelu", candidate, target="cpu", cases="float32")


@pytest.fixture
def file(tmp_path):
    (folder := tmp_path / "mes noyaux é").mkdir()
    (folder / "sibling.py").write_text("SLOPE = 1.702\n")
    (path := folder / "kernel.py").write_text(CORRECT)
    return path


@pytest.fixture
def shell():
    shell = InteractiveShell.instance()
    workbench.load_ipython_extension(shell)
    yield shell
    shell.reset()
    cells.kernels.clear()


@pytest.mark.parametrize(
    "text", [CORRECT, "\ufeff" + CORRECT, CORRECT.replace("\n", "\r\n"), f"\n\n{CORRECT}\n\n"]
)
def test_files_as_people_save_them(file, text):
    file.write_bytes(text.encode())
    check(f"{file}:mine").assert_passed()


def test_an_edit_to_a_sibling_counts_and_a_snapshot_stays(file):
    before = freeze(f"{file}:mine")
    assert check(before)
    file.with_name("sibling.py").write_text("SLOPE = 1.703\n")
    assert check(f"{file}:mine").status == "failed"
    assert check(before)


def test_a_snapshot_reaches_across_cells_and_stays_what_it_was(shell):
    shell.run_cell("import torch\nSLOPE = 1.702", store_history=True)
    shell.run_cell("def gate(x):\n    return torch.sigmoid(SLOPE * x)", store_history=True)
    shell.run_cell(
        "%%kernel quick_gelu\ndef mine(x):\n    return x * gate(x)\n", store_history=True
    )
    before = freeze("mine")
    assert "SLOPE = 1.702" in before.source and check("mine")
    shell.run_cell("SLOPE = 2", store_history=True)
    assert check(before)
    assert not check(shell.user_ns["mine"])


def test_a_cells_errors_have_its_own_line_numbers(shell):
    shell.run_cell("%%kernel\ndef mine(x):\n    y = x\n    return y / undefined\n")
    assert "line 4, in mine" in check("mine").failure.first.detail
    assert not shell.run_cell("%%kernel\ndef mine(x):\n    return x +\n").success
    assert "SyntaxError" in check("mine").reason and "line 3" in check("mine").reason


@pytest.mark.parametrize(
    ("text", "address", "words"),
    [
        ("def mine(x):\n    return x +\n", ":mine", ["SyntaxError", "line 2", "return x +"]),
        ("def mine(x, y): pass", ":mine", ["wrong signature", "it must take (x)"]),
        ("def mine(x): pass", ":mien", ["no function 'mien'", "it has mine"]),
        ("def mine(x): pass", "", ["name the function too"]),
        ("def mine(x): pass", "c:mine", ["No such file"]),
        ("import not_installed", ":mine", ["No module named 'not_installed'"]),
    ],
)
def test_a_candidate_that_does_not_load_could_not_run(file, text, address, words):
    file.write_text(text)
    report = check(f"{file}{address}")
    assert report.status == "could_not_run"
    assert all(word in str(report) for word in words)
    assert len(str(report).splitlines()) <= 5


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"op": "rmsnorm"}, "did you mean 'rms_norm'"),
        ({"target": "fake:tpu"}, "fake:cuda"),
        ({"target": "gpu"}, "use one of cpu, cuda"),
        ({"target": "rocm" if torch.cuda.is_available() else "cuda"}, "use the target 'fake:"),
        ({"candidate": "trition"}, "it has reference, compiled"),
        ({"dtypes": "fp12"}, "float32, float16"),
        ({"cases": "colums=3"}, "it has rows, width, eps"),
        ({"cases": "rows=-1"}, "from 0 up"),
        ({"cases": "rows=1000000 width=1000000"}, "'meta'"),
    ],
)
def test_a_wrong_request_names_the_fix(call, words):
    with pytest.raises(workbench.UsageError, match=words):
        workbench.check(**{"op": "rms_norm", "target": "cpu"} | call)


def test_a_run_with_no_cases_is_no_pass():
    assert workbench.check("rms_norm", cases=[]).status == "could_not_run"
    report = workbench.check("rms_norm", "triton", target="cpu")
    assert report.status == "could_not_run" and "runs on a GPU" in report.reason


def test_the_commands_exit_status_and_json(file, capsys, tmp_path):
    def run(*words):
        status = main(["check", "quick_gelu", *words, "--target", "cpu", "--json"])
        return status, json.loads(capsys.readouterr().out)["status"]

    assert run(f"{file}:mine", "--html", str(tmp_path / "report.html")) == (0, "passed")
    assert "PASSED" in (tmp_path / "report.html").read_text()
    file.write_text("def mine(x):\n    print('{')\n    return x.clone()")
    assert run(f"{file}:mine") == (1, "failed")
    assert run(f"{file}:other") == run("nonesuch") == (2, "could_not_run")


def test_the_command_takes_a_reference_and_its_example(file):
    file.write_text(f"{CORRECT}\ndef example():\n    return torch.randn(3, 9)\n")
    assert main(["check", f"{file}:mine", f"{file}:mine", "--example", f"{file}:example"]) == 0


@pytest.mark.external
def test_the_callers_process_needs_no_torch_or_jupyter():
    script = "import sys; from workbench.cli import main; status = main(['check', 'rms_norm'])\n"
    script += "sys.exit(status or bool({'torch', 'plotly', 'IPython'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_an_implementation_that_the_first_release_pickled_still_loads():
    pickled = b"cworkbench.checking.subject\nChosen\n(Vrms_norm\nVreference\ntR."
    stored = Snapshot("reference", pickled=pickled)
    workbench.check("rms_norm", stored, target="cpu", cases="bf16").assert_passed()


def test_declared_traits_that_the_first_release_pickled_still_hold():
    def in_place(x):
        x.mul_((1.702 * x).sigmoid())

    in_place.kernel_limits = KernelTraits(mutates=("x",))
    pickled = cloudpickle.dumps(in_place, protocol=0)
    old = pickled.replace(b"dispatch.traits\nKernelTraits", b"dispatch.limits\nLimits")
    assert old != pickled
    stored = Snapshot("in_place", pickled=old)
    workbench.check("quick_gelu", stored, target="cpu", cases="float32").assert_passed()


@pytest.mark.parametrize(
    ("name", "arguments", "kind"),
    [("_rebuild_triton", ({},), "JITFunction"), ("_rebuild_compiled", (), "function")],
)
def test_a_kernel_that_the_first_release_pickled_is_rebuilt(name, arguments, kind):
    pytest.importorskip("triton")
    rebuild = pickling.loads(f"cworkbench.candidates.pickling\n{name}\n.".encode())
    kernel = rebuild(check, *arguments)
    assert kernel is not check and type(kernel).__name__ == kind
    assert innermost_function(kernel) is check


def test_a_triton_kernel_needs_a_launcher(file):
    pytest.importorskip("triton")
    file.write_text("import triton\n@triton.jit\ndef mine(x):\n    pass\n")
    assert "mine is a Triton kernel; give the Python function" in check(f"{file}:mine").reason
