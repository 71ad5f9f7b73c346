import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from browser import PATIENCE, opened, write_notebook
from conftest import ROOT, publish_package

pytestmark = pytest.mark.browser
KERNEL = """%%kernel rms_norm
import torch

def mine(x, weight, eps, fused=True):
    h = x.float()
    out = (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)
    FAULT
    return out
"""
ONE_BAD_ELEMENT = "if x.shape == (19, 576): out[7, 300] += 1; print('<img src=x id=injected>')"


def photograph(lab, name):
    """`make screenshots` keeps one of each panel, to be looked at."""
    if folder := os.environ.get("SCREENSHOTS"):
        lab.root.page.wait_for_timeout(700)
        lab.root.screenshot(path=Path(folder, f"{name}.png"))


def test_the_tutorial_runs_and_a_control_changes_the_verdict_and_the_plots(tmp_path):
    with opened(Path(shutil.copy(ROOT / "notebooks" / "rmsnorm.ipynb", tmp_path))) as notebook:
        cells, lab = notebook.code_cells, notebook.lab()
        for cell in cells[:7]:
            notebook.run(cell)
        lab.says("FAILED")
        lab.says("overflow")
        lab.shows("Error of output")
        photograph(lab, "lab")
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
        photograph(lab, "time-fake")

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


@pytest.mark.parametrize("theme", ["Light", pytest.param("Dark", marks=pytest.mark.slow)])
def test_the_whole_loop_from_a_fault_to_production(tmp_path, theme):
    package = publish_package(tmp_path)
    start = "import workbench"
    show = 'workbench.Lab("rms_norm", target="cpu", dtype="float32")'
    write_notebook(tmp_path / "loop.ipynb", start, KERNEL.replace("FAULT", ONE_BAD_ELEMENT), show)
    with opened(tmp_path / "loop.ipynb", f"JupyterLab {theme}") as notebook:
        page, cells, lab = notebook.page, notebook.code_cells, notebook.lab()
        for cell in cells:
            notebook.run(cell)
        lab.says("FAILED")
        lab.shows("output[7, 300]")
        lab.shows("each point is the worst of 1 × 3")
        photograph(lab, f"{theme}-diff")

        lab.plot.scroll_into_view_if_needed()
        area = lab.plot.locator(".nsewdrag").bounding_box()
        x, y = area["x"] + area["width"] * 300 / 576, area["y"] + area["height"] * 7.5 / 19
        page.mouse.move(x - 25, y - 30)
        page.mouse.down()
        page.mouse.move(x + 25, y + 30, steps=5)
        page.mouse.up()
        expect(lab.plot.locator(".gtitle")).to_have_text(
            "Error of output, against the fp64 reference", timeout=PATIENCE
        )
        left, right = lab.plot.evaluate("plot => plot.layout.xaxis.range")
        assert 270 < left < 300 < right < 330
        photograph(lab, f"{theme}-zoom")
        lab.root.locator(".workbench-grid .passed[title*='width=31 ']").click()
        lab.shows(re.compile(r"The tolerance is \S+ on float32 rows=19 width=31 "))

        notebook.run(cells[2])  # The Lab that this replaces must not check the next edit too.
        lab.says("FAILED")
        lab.open("Report")
        lab.root.get_by_text("what the candidate printed").click()
        lab.shows("<img src=x id=injected>")
        assert page.locator("#injected").count() == 0
        photograph(lab, f"{theme}-report")
        lab.open("Ship")
        lab.press("Promote…")
        lab.shows("REFUSED")

        notebook.run(cells[1], KERNEL.replace("FAULT", "pass"))
        lab.says("PASSED")
        lab.open("Time")
        lab.shows("torch.compile")
        lab.rests()
        photograph(lab, f"{theme}-time")
        lab.open("History")
        lab.shows("out[7, 300] += 1")
        assert lab.root.locator("option", has_text="check · PASSED").count() == 1
        photograph(lab, f"{theme}-history")

        lab.open("Tune")
        lab.root.get_by_label("Keyword arguments").fill("fused")
        lab.press("Tune")
        lab.shows("write the values to try as")
        lab.root.get_by_label("Keyword arguments").fill("fused=[True, False]")
        lab.press("Tune")
        lab.shows("2 configs passed")
        photograph(lab, f"{theme}-tune")

        lab.open("Ship")
        lab.press("Promote…")
        lab.shows("+def mine(x, weight, eps")
        assert not list(package.glob("*.json"))
        photograph(lab, f"{theme}-ship")
        lab.press("Write these files")
        lab.shows("PROMOTED")
        lab.says("PASSED")
        lab.rests()
        lab.press("Save the report")
        lab.shows("Saved rms_norm_report_1.html")

        lab.open("Source")
        lab.choose("Start from", "reference")
        lab.press("Open a copy")
        lab.says("PASSED (partial) rms_norm as rms_norm")
        editor = lab.root.locator("textarea")
        editor.fill(editor.input_value().replace("+ eps", "+ 1"))
        lab.press("Save and check")
        lab.says("ignored eps")
        photograph(lab, f"{theme}-source")

        page.goto((tmp_path / "rms_norm_report_1.html").as_uri())
        expect(page.locator(".js-plotly-plot")).to_have_count(4, timeout=PATIENCE)
        assert notebook.hosts - {None} == {"127.0.0.1"}

    script = "import torch, layerops\nwith layerops.record() as calls:\n"
    script += "    layerops.rms_norm(torch.ones(2, 8), torch.ones(8), 1e-6)\nprint(*calls)"
    assert "mine" in subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, text=True
    )


@pytest.mark.slow
@pytest.mark.model
def test_a_fault_in_a_model_is_shown_handed_to_a_lab_and_mended(tmp_path):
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
        photograph(lab, "model")

        lab.press("Open that layer in a Lab")
        notebook.lab(1).says("FAILED")
        notebook.lab(1).shows("Error of output")
        photograph(notebook.lab(1), "model-layer")

        source = kernel.locator(".cm-content").inner_text().replace("x.half()", "x.float()")
        notebook.run(kernel, source)
        expect(lab.verdict.first).to_contain_text("PASSED", timeout=PATIENCE)
        lab.root.get_by_label("Ops").fill("none +RMSNrom")
        expect(lab.verdict.first).to_contain_text("NO VERDICT")
        lab.root.get_by_role("button", name="Run again").first.click()
        lab.shows("did you mean 'RMSNorm'")
