import shutil
import subprocess
import sys

import nbformat
import pytest

from conftest import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_kernel_cells_pass_ruff_and_no_output_is_stored(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    for cell in cells:
        if cell.source.startswith("%%kernel"):
            command = [sys.executable, "-m", "ruff", "check", "--stdin-filename", "cell.py"]
            source = cell.source.partition("\n")[2] + "\n"
            subprocess.run(command, input=source, text=True, cwd=ROOT, check=True)


@pytest.mark.slow
def test_breaking_the_production_kernel_fails_the_tutorial(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "kernels", tmp_path, dirs_exist_ok=True)
    kernel = tmp_path / "layerops" / "cpu" / "norms.py"
    kernel.write_text(kernel.read_text().replace(" + eps", ""))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-m", "pytest", "-x", "--nbval", "notebooks/rmsnorm.ipynb"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 1 and "ignored eps" in run.stdout
