"""Each tab of the Lab, from a fault to production. One server, kernel, page and Lab serve all."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from browser import PATIENCE, opened, write_notebook
from conftest import publish_package

pytestmark = pytest.mark.browser
# It times only the smallest input, since torch.compile compiles for each.
START = """import workbench
from workbench.widgets import session
session._MOST_TIMED_ELEMENTS = 2000"""
CORRECT = """%%kernel rms_norm
import torch

def mine(x, weight, eps, fused=True):
    h = x.float()
    out = (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)
    return out
"""
ONE_BAD_ELEMENT = "if x.shape == (19, 576): out[7, 300] += 1; print('<img src=x id=injected>')"
FAULTY = CORRECT.replace("return out", f"{ONE_BAD_ELEMENT}\n    return out")
SHOW = 'workbench.Lab("rms_norm", target="cpu", dtype="float32")'


@pytest.fixture(scope="module", params=["Light", pytest.param("Dark", marks=pytest.mark.slow)])
def theme(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory, theme):
    folder = tmp_path_factory.mktemp(theme)
    publish_package(folder)
    return folder


@pytest.fixture(scope="module")
def served(folder, theme):
    write_notebook(path := folder / "loop.ipynb", START, FAULTY, SHOW)
    history = str(folder / "history.sqlite")
    with opened(path, f"JupyterLab {theme}", WORKBENCH_HISTORY=history) as notebook:
        for cell in notebook.code_cells:
            notebook.run(cell)
        notebook.lab().says("FAILED")
        yield notebook


@pytest.fixture
def notebook(served):
    yield served
    assert served.hosts - {None} == {"127.0.0.1"}


def lab_on(notebook, source, tab):
    """The kernel's cell runs again only if the Lab is not on that source already."""
    lab = notebook.lab()
    verdict = "FAILED mine as" if source == FAULTY else "PASSED (partial) mine as"
    if verdict not in lab.verdict.text_content():
        notebook.run(notebook.code_cells[1], source)
    lab.says(verdict)
    lab.open(tab)
    return lab


def test_the_heatmap_shows_one_bad_element_and_a_drag_zooms_to_it(notebook, theme):
    lab, mouse = lab_on(notebook, FAULTY, "Diff"), notebook.page.mouse
    lab.shows("output[7, 300]")
    lab.shows("each point is the worst of 1 × 3")
    lab.photograph(f"{theme}-diff")
    lab.plot.scroll_into_view_if_needed()
    area = lab.plot.locator(".nsewdrag").bounding_box()
    x, y = area["x"] + area["width"] * 300 / 576, area["y"] + area["height"] * 7.5 / 19
    mouse.move(x - 25, y - 30)
    mouse.down()
    mouse.move(x + 25, y + 30, steps=5)
    mouse.up()
    title = "Error of output, against the fp64 reference"
    expect(lab.plot.locator(".gtitle")).to_have_text(title, timeout=PATIENCE)
    left, right = lab.plot.evaluate("plot => plot.layout.xaxis.range")
    assert 270 < left < 300 < right < 330
    lab.photograph(f"{theme}-zoom")


def test_a_click_on_a_square_shows_that_case(notebook):
    lab = lab_on(notebook, FAULTY, "Diff")
    lab.root.locator(".workbench-grid .passed[title*='width=31 ']").click()
    lab.shows(re.compile(r"The tolerance is \S+ on float32 rows=19 width=31 "))


def test_what_the_kernel_prints_is_shown_as_text(notebook, theme):
    lab = lab_on(notebook, FAULTY, "Report")
    lab.root.get_by_text("what the candidate printed").click()
    lab.shows("<img src=x id=injected>")
    assert notebook.page.locator("#injected").count() == 0
    lab.photograph(f"{theme}-report")


def test_a_failing_kernel_is_not_promoted(notebook):
    lab = lab_on(notebook, FAULTY, "Ship")
    lab.press("Promote…")
    lab.shows("REFUSED")


def test_history_shows_an_edit_which_a_replaced_lab_does_not_check_again(notebook, theme):
    lab_on(notebook, FAULTY, "History")
    notebook.run(notebook.code_cells[2])
    lab = lab_on(notebook, FAULTY, "History")
    passes = lab.root.locator("option", has_text="check · PASSED")
    before = passes.count()
    lab_on(notebook, CORRECT, "History").rests()
    lab.shows("out[7, 300] += 1")
    assert passes.count() == before + 1
    lab.photograph(f"{theme}-history")


def test_the_timing_comes_to_include_torch_compile(notebook, theme):
    lab = lab_on(notebook, CORRECT, "Time")
    lab.shows("torch.compile")
    lab.rests()
    lab.photograph(f"{theme}-time")


def test_tuning_explains_a_mistake_and_then_tries_each_config(notebook, theme):
    lab = lab_on(notebook, CORRECT, "Tune")
    lab.root.get_by_label("Keyword arguments").fill("fused")
    lab.press("Tune")
    lab.shows("write the values to try as")
    lab.root.get_by_label("Keyword arguments").fill("fused=[True, False]")
    lab.press("Tune")
    lab.shows("2 configs passed")
    lab.photograph(f"{theme}-tune")


def test_a_saved_report_draws_its_plots_with_no_network(notebook, folder):
    lab = lab_on(notebook, CORRECT, "Ship")
    lab.rests()
    lab.press("Save the report")
    lab.shows("Saved rms_norm_report_1.html")
    with notebook.page.context.browser.new_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := (folder / "rms_norm_report_1.html").as_uri())
        expect(page.locator(".js-plotly-plot")).to_have_count(4, timeout=PATIENCE)
    assert [each for each in requests if not each.startswith(("data:", "blob:"))] == [address]


def test_a_promotion_is_previewed_and_written_and_production_runs_it(notebook, folder, theme):
    lab = lab_on(notebook, CORRECT, "Ship")
    lab.press("Promote…")
    lab.shows("+def mine(x, weight, eps")
    assert not list(folder.glob("my_kernels/*.json"))
    lab.photograph(f"{theme}-ship")
    lab.press("Write these files")
    lab.shows("PROMOTED")
    lab.says("PASSED")
    script = "import torch, layerops\nwith layerops.record() as calls:\n"
    script += "    layerops.rms_norm(torch.ones(2, 8), torch.ones(8), 1e-6)\nprint(*calls)"
    assert "mine" in subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)


def test_a_copy_of_the_reference_is_edited_and_checked(notebook, theme):
    lab = notebook.lab()
    lab.open("Source")
    lab.choose("Start from", "reference")
    lab.press("Open a copy")
    lab.says("PASSED (partial) rms_norm as rms_norm")
    editor = lab.root.locator("textarea")
    editor.fill(editor.input_value().replace("+ eps", "+ 1"))
    lab.press("Save and check")
    lab.says("ignored eps")
    lab.photograph(f"{theme}-source")
