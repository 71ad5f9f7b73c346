"""The notebooks, in a browser."""

import os
import shutil
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from browser import PATIENCE, opened
from conftest import ROOT

pytestmark = pytest.mark.browser


def test_the_tutorial_runs_and_a_control_changes_the_verdict_and_the_plots(tmp_path):
    tutorial = nbformat.read(ROOT / "notebooks" / "rmsnorm.ipynb", 4)
    # torch.compile compiles for each shape that is timed. nbval runs the notebook with them all.
    [cell] = [each for each in tutorial.cells if "cpu_lab = " in each.source]
    cell.source = cell.source.replace('"float32"', '"float32", shape="rows=16"')
    nbformat.write(tutorial, tmp_path / "rmsnorm.ipynb")
    with opened(tmp_path / "rmsnorm.ipynb") as notebook:
        cells, lab = notebook.code_cells, notebook.lab()
        for cell in cells[:7]:
            notebook.run(cell)
        lab.says("FAILED")
        lab.says("overflow")
        lab.shows("Error of output")
        lab.photograph("lab")
        overflowing = lab.plotted()

        lab.choose("Input", "normal")
        lab.says("PASSED (partial)")
        lab.fill("Shape", "rows=4")
        lab.choose("Input", "all")
        lab.says("FAILED")
        lab.choose("Input", "normal")
        lab.fill("Shape", "")
        lab.says("PASSED (partial)")
        lab.rests()
        lab.shows("Error of output")
        assert lab.plotted() != overflowing
        lab.choose("Input", "real")
        lab.says("FAILED")
        notebook.run(cells[7])
        lab.says("PASSED")
        lab.open("Time")
        lab.shows("a fake target has no timings")
        lab.shows("roofline bound")
        lab.photograph("time-fake")

        lab.choose("Target", "cuda" if not shutil.which("nvidia-smi") else "rocm")
        lab.shows("to check without one, use the target")
        lab.choose("Target", "fake:cuda")
        for cell in cells[8:]:
            notebook.run(cell)
        notebook.lab(1).says("my_numba")
        notebook.lab(1).shows("Roofline")

        lab.says("PASSED my_triton as rms_norm on fake:cuda")
        lab.shows("a fake target has no timings")
        lab.choose("Candidate", "first_attempt")
        lab.says("overflow")
        assert notebook.hosts - {None} == {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.model
def test_a_fault_in_a_model_is_shown_handed_to_a_lab_and_fixed(tmp_path):
    with opened(Path(shutil.copy(ROOT / "notebooks" / "whole_model.ipynb", tmp_path))) as notebook:
        first, kernel, widget = notebook.code_cells[:3]
        notebook.run(first)
        first.screenshot(path=Path(os.environ.get("SCREENSHOTS", tmp_path), "model-report.png"))
        for cell in (kernel, widget):
            notebook.run(cell)
        lab = notebook.lab()
        lab.shows("bisecting")
        lab.says("FAILED")
        lab.says("model.layers.17.")
        lab.shows("Drift of each token")
        lab.photograph("model")

        lab.press("Open that layer in a Lab")
        notebook.lab(1).says("FAILED")
        notebook.lab(1).shows("Error of output")
        notebook.lab(1).photograph("model-layer")

        source = kernel.locator(".cm-content").inner_text().replace("x.half()", "x.float()")
        notebook.run(kernel, source)
        expect(lab.verdict.first).to_contain_text("PASSED", timeout=PATIENCE)
        lab.root.get_by_label("Ops").fill("none +RMSNrom")
        expect(lab.verdict.first).to_contain_text("NO VERDICT")
        lab.root.get_by_role("button", name="Run again").first.click()
        lab.shows("did you mean 'RMSNorm'")
