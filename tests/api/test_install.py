"""The product as a newcomer meets it: installed from a wheel, and run from another folder."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

import workbench
from conftest import CORRECT, ROOT
from workbench.api.launcher import copy_notebooks
from workbench.cli import main

NOTEBOOKS = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))
IN_PRODUCTION = """
import sys, torch, layerops
with layerops.record() as calls:
    layerops.rms_norm(torch.randn(2, 64), torch.ones(64), 1e-6)
assert calls == {("rms_norm", "numba"): 1} and layerops.__file__.startswith(sys.prefix)
"""


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.external
def test_a_wheel_in_a_new_environment_checks_a_kernel_from_another_folder(tmp_path):
    """The environment borrows this one's other packages; the slow test installs those too."""
    pip, home, work = [sys.executable, "-m", "pip"], tmp_path / "env", tmp_path / "work"
    run(
        *pip,
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--wheel-dir",
        tmp_path,
        ROOT,
        cwd=tmp_path,
    )
    venv.create(home)
    python, command = home / "bin" / "python", home / "bin" / "workbench"
    run(*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"), cwd=tmp_path)
    [packages] = home.glob("lib/*/site-packages")
    # Not by a .pth file: a package outside site-packages counts as the user's, and is all read.
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.suffix != ".pth" and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)

    work.mkdir()
    (work / "mine.py").write_text(CORRECT)
    (work / "sibling.py").write_text("SLOPE = 1.702")
    run(python, "-c", IN_PRODUCTION, cwd=work)
    assert "PASSED" in run(
        command, "check", "quick_gelu", "mine.py:mine", "--target", "cpu", cwd=work
    )
    run(command, "lab", "--version", cwd=work)
    assert sorted(path.name for path in work.glob("*.ipynb")) == NOTEBOOKS
    for asset in (
        "widgets/plot.js",
        "widgets/drawings.css",
        "cases/smollm2_activations.safetensors",
    ):
        assert (packages / "workbench" / asset).exists()


@pytest.mark.slow
def test_the_base_install_from_git_has_no_jupyter_and_the_doctor_fixes_that(tmp_path):
    venv.create(home := tmp_path / "env", with_pip=True)
    python, command = home / "bin" / "python", home / "bin" / "workbench"
    pinned = ["--quiet", "--constraint", ROOT / "constraints.txt"]
    run(python, "-m", "pip", "install", *pinned, f"git+{ROOT.as_uri()}", cwd=tmp_path)
    assert not re.search("jupyter|ipy", run(python, "-m", "pip", "list", cwd=tmp_path))
    run(python, "-c", IN_PRODUCTION, cwd=tmp_path)
    for words in (["check", "rms_norm"], ["lab"]):
        assert "workbench doctor" in run(command, *words, cwd=tmp_path, status=2)
    findings = json.loads(run(command, "doctor", "--json", cwd=tmp_path))["findings"]
    [fix] = [each["fix"] for each in findings if each["name"] == "[lab]"]
    run("sh", "-c", fix, cwd=tmp_path)
    run(command, "check", "rms_norm", "--target", "cpu", cwd=tmp_path)
    run(command, "lab", "--version", cwd=tmp_path)
    [fix] = [each["fix"] for each in findings if each["name"] == "fake:cuda"]
    run("sh", "-c", fix, cwd=tmp_path)  # Empty if this build of torch brought Triton.
    run(command, "check", "rms_norm", "--target", "fake:cuda", "--case", "rows=4", cwd=tmp_path)


def test_no_extra_installs_a_triton_over_the_one_that_torch_brings():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "triton" not in str([project["dependencies"], project["optional-dependencies"]]).lower()


def test_copying_the_notebooks_overwrites_nothing(tmp_path):
    mine = tmp_path / "rmsnorm.ipynb"
    mine.write_text("my own work")
    assert sorted([*copy_notebooks(tmp_path), mine.name]) == NOTEBOOKS
    assert mine.read_text() == "my own work" and copy_notebooks(tmp_path) == []


def test_help_imports_no_torch(tmp_path):
    command = Path(sys.executable).with_name("workbench")
    imports = run(sys.executable, "-X", "importtime", command, "--help", cwd=tmp_path)
    assert "workbench.cli" in imports and not re.search(r"\| +(torch|numpy)$", imports, re.M)


@pytest.mark.slow
def test_the_documented_ci_job_passes_and_then_catches_a_slowdown(tmp_path):
    def git(*words):
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words, cwd=tmp_path)

    (tmp_path / "my_cpu.py").write_text(
        "import layerops\n"
        "def rms_norm(x, weight, eps):\n"
        "    from settings import REPEATS\n"
        "    return [layerops.rms_norm(x, weight, eps) for _ in range(REPEATS)][0]\n"
    )
    (tmp_path / "my_gpu.py").write_text("from layerops.ops.rms_norm.gpu import rms_norm\n")
    (tmp_path / "settings.py").write_text("REPEATS = 20\n")
    git("init")
    git("add", ".")
    git("commit", "-m", "First")
    manual = (ROOT / "docs" / "install.md").read_text()
    *checks, bench = (
        [*shlex.split(line.replace("$BASE", "HEAD")), "--case", "rows=4"]
        for line in re.findall("- run: workbench (.*)", manual)
    )
    with contextlib.chdir(tmp_path):
        assert [main([*check, "--dtype", "bf16"]) for check in checks] == [0, 0]
        for repeats, status in ((1, 0), (400, 1)):  # Twenty times apart: past any noise.
            (tmp_path / "settings.py").write_text(f"REPEATS = {repeats}\n")
            assert main(bench) == status
        with pytest.raises(workbench.UsageError, match="git does not know"):
            workbench.bench("rms_norm", "my_cpu.py:rms_norm", target="cpu", against="--help")
