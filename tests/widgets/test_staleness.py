"""What a page shows belongs to the code that the user sees now. One JupyterLab serves them all."""

import re
import shutil

import psutil
import pytest
from playwright.sync_api import expect

from browser import PATIENCE, opened, write_notebook
from conftest import ROOT, publish_package

pytestmark = pytest.mark.browser
WIDGETS = """\
from workbench import widgets
FEW = {"target": "cpu", "dtype": "float32", "values": "normal", "shape": "rows=2"}
"""
START = WIDGETS + "import os, pathlib, torch, layerops, workbench\n"
GELU = "import torch\ndef mine(x):\n    return x * torch.sigmoid(SLOPE * x)\n"
CORRECT, WRONG = GELU.replace("SLOPE", "1.702"), GELU.replace("SLOPE", "2.0")


class Page:
    """Three cells: one for a kernel, one for a widget, and one for everything else."""

    def __init__(self, notebook, folder):
        self.notebook, self.folder, self.page = notebook, folder, notebook.page
        self.cells = notebook.code_cells

    def kernel(self, source, **options):
        self.notebook.run(self.cells[0], source, **options)

    def show(self, source):
        self.notebook.run(self.cells[1], source)
        return self.notebook.lab()

    def run(self, source, **options):
        self.notebook.run(self.cells[2], source, **options)

    def write(self, name, text):
        (self.folder / name).write_text(text)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staleness")
    publish_package(folder)
    write_notebook(folder / "a.ipynb", "", "", "")
    shutil.copy(ROOT / "tests" / "models.py", folder)
    history = str(folder / "history.sqlite")
    with opened(folder / "a.ipynb", WORKBENCH_HISTORY=history) as notebook:
        yield Page(notebook, folder)


@pytest.fixture
def page(served):
    served.show(START + "from workbench.candidates import cells; cells.kernels.clear()")
    return served


def test_an_ordinary_cell_changes_what_a_kernel_cell_depends_on(page):
    page.run("SLOPE = 1.702\ndef gate(x):\n    return torch.sigmoid(SLOPE * x)")
    kernel = "%%kernel quick_gelu\nSCALE = {'by': 1}\ndef mine(x):\n"
    page.kernel(kernel + "    return x * gate(x) * SCALE['by']")
    lab = page.show("widgets.VerdictPanel('quick_gelu', **FEW)")
    lab.says("PASSED")
    for breaks, fixes in [
        ("def gate(x):\n    return x", "def gate(x):\n    return (SLOPE * x).sigmoid()"),
        ("SLOPE = 2", "SLOPE = 1.702"),
        ("SCALE['by'] = 2", "SCALE = {'by': 1}"),
    ]:
        page.run(breaks)
        lab.says("FAILED")
        page.run(fixes)
        lab.says("PASSED")
    page.run("def gate(x):\n    return x +", may_fail=True)
    lab.says("the cell that redefines gate failed")


def test_a_triton_kernel_in_an_ordinary_cell_is_followed(page):
    kernel = """\
import triton, triton.language as tl
@triton.jit
def gelu(X, Out, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(X + i, i < n)
    tl.store(Out + i, x * tl.sigmoid(1.702 * x), i < n)
"""
    page.kernel(kernel)
    page.run(
        "def launch(x):\n    out = torch.empty_like(x)\n"
        "    gelu[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel())\n    return out"
    )
    lab = page.show("widgets.VerdictPanel('quick_gelu', launch, **FEW | {'target': 'fake:cuda'})")
    lab.says("PASSED")
    page.kernel(kernel.replace("1.702", "2"))
    lab.says("FAILED")


def test_an_attribute_of_a_module_and_the_environment_are_followed(page):
    page.write("helper.py", "S = 1.702\n")
    page.run("import helper\n" + GELU.replace("SLOPE", "float(os.getenv('SLOPE', helper.S))"))
    lab = page.show("panel = widgets.HistoryPanel('quick_gelu', mine, **FEW)\npanel")
    lab.says("PASSED")
    page.run("helper.S = 2.0")
    lab.says("FAILED")
    lab.shows("+# helper.S in memory")
    page.run("helper.S = 1.702\npanel.restore(panel.session.last_run)")
    lab.says("is a saved version")
    lab.says("FAILED")
    page.run("os.environ['SLOPE'] = '1.702'")
    lab.says("PASSED")


def test_an_imported_function_follows_its_file(page):
    page.write("imported.py", "SLOPE = 1.702\n" + GELU)
    lab = page.show("from imported import mine\nwidgets.VerdictPanel('quick_gelu', mine, **FEW)")
    lab.says("PASSED")
    page.write("imported.py", "SLOPE = 2.0\n" + GELU)
    lab.says("FAILED")


def test_a_reference_and_its_example_are_followed(page):
    page.run("def double(x):\n    return 2 * x\nx = torch.ones(2, 8)")
    page.kernel("%%kernel double\ndef of_positives(x):\n    return 2 * x.abs()")
    lab = page.show("widgets.VerdictPanel(double, example=(x,), target='cpu', values='example')")
    lab.says("PASSED")
    for source, verdict in [
        ("x.neg_()", "FAILED"),
        ("x = torch.ones(2, 8)", "PASSED"),
        ("def double(x):\n    return x + 2", "FAILED"),
    ]:
        page.run(source)
        lab.says(verdict)
    page.kernel("%%kernel double\ndef double(x):\n    return -x")  # A candidate, not a reference.
    lab.says("FAILED double as double")


def test_a_kernel_cell_for_an_unknown_op_is_refused_and_its_verdict_goes(page):
    page.kernel("%%kernel quick_gelu\n" + CORRECT)
    lab = page.show("widgets.VerdictPanel('quick_gelu', **FEW)")
    lab.says("PASSED")
    page.kernel("%%kernel quik_gelu\n" + WRONG.replace("mine", "renamed"), may_fail=True)
    expect(page.cells[0]).to_contain_text("did you mean 'quick_gelu'?")
    lab.says("COULD NOT RUN")
    page.kernel("%%kernel quick_gelu\n" + CORRECT)
    lab.says("PASSED")
    page.kernel("%%kernel gelu_and_mul\n" + WRONG)
    lab.says("its cell is now for gelu_and_mul")


def test_the_shape_box_and_the_menus_narrow_a_check_together(page):
    page.run(GELU.replace("SLOPE * x)", "1.702 * x) * (x.abs() < 100)"))
    lab = page.show(
        "panel = widgets.VerdictPanel('quick_gelu', mine, **FEW)\n"
        "panel.children += (widgets.Picker(panel.session),)\npanel"
    )
    lab.says("PASSED (partial)")
    lab.choose("Input", "all")
    lab.says("FAILED")
    lab.fill("Shape", "rows=2 values=tiny")
    lab.shows("values: tiny")
    lab.fill("Shape", "rows=2 bf16")
    lab.shows("Dtype is float32, but Shape says bfloat16")
    lab.says("NO VERDICT")


def test_the_editor_saves_the_file_that_is_checked_and_loses_no_text(page):
    first, second = page.folder / "first.py", page.folder / "second.py"
    first.write_bytes(("\ufeff" + CORRECT).replace("\n", "\r\n").encode())
    second.write_text(CORRECT + "# The second.\n")
    lab = page.show("widgets.AuthorPanel('quick_gelu', 'first.py:mine', **FEW)")
    editor, before = lab.root.locator("textarea"), first.read_bytes()
    expect(editor).to_have_value(CORRECT)
    editor.fill(WRONG)
    lab.shows("the verdict is for the file as last saved")
    lab.fill("or watch", "second.py:mine")
    lab.press("Watch")
    lab.shows("first.py has unsaved edits")
    expect(editor).to_have_value(second.read_text())
    editor.fill("def mine(x): return")
    lab.press("Save and check")
    lab.says("FAILED")
    assert (first.read_bytes(), second.read_text()) == (before, "def mine(x): return")

    lab.fill("or watch", "first.py:mine")
    lab.press("Watch")
    expect(editor).to_have_value(WRONG, timeout=PATIENCE)
    lab.says("PASSED")
    lab.press("Save and check")
    lab.says("FAILED")
    assert first.read_bytes() == before.replace(b"1.702", b"2.0")

    editor.fill(WRONG + "# Typed here.\n")
    lab.shows("the verdict is for the file as last saved")
    first.write_text(elsewhere := CORRECT + "# Typed elsewhere.\n")
    lab.says("PASSED")
    lab.press("Save and check")
    lab.shows('press "Load the file"')
    lab.photograph("conflict")
    lab.press("Load the file")
    expect(editor).to_have_value(elsewhere, timeout=PATIENCE)
    lab.root.get_by_text("your text before").click()
    lab.shows("# Typed here.")
    editor.fill(WRONG)
    lab.press("Save and check")
    lab.says("FAILED")


def test_against_follows_its_file(page):
    page.write("other.py", CORRECT)
    page.run(CORRECT)
    lab = page.show(
        "panel = widgets.DiffPanel('quick_gelu', 'other.py:mine', **FEW)\n"
        "panel.session.add(mine)\npanel"
    )
    lab.choose("Against", "other.py:mine")
    lab.shows("equals mine everywhere")
    page.write("other.py", WRONG)
    lab.shows("worst elements")


def test_history_keeps_its_selection_and_marks_a_partial_check(page):
    page.kernel("%%kernel quick_gelu\n" + CORRECT)
    lab = page.show("widgets.HistoryPanel('quick_gelu', **FEW, history='own.sqlite')")
    first = lab.root.locator("option[value='1']")
    expect(first).to_contain_text("check · PASSED (partial)", timeout=PATIENCE)
    first.click()
    page.kernel("%%kernel quick_gelu\n" + WRONG)
    expect(lab.root.locator("option")).to_have_count(2, timeout=PATIENCE)
    expect(lab.root.locator("select")).to_have_value("1")
    lab.shows("PASSED (partial) Run 1")
    lab.press("Use this version")
    lab.says("mine (run 1) is a saved version")
    lab.says("PASSED")
    lab.photograph("history")


HOLDS_THE_LAST_TIMING = """
from workbench.widgets import session
from workbench.workers.protocol import Cancelled
def held(*args, peers, cancel, **options):
    if peers is None:
        cancel.wait()
        raise Cancelled
    return workbench.bench(*args, peers=peers, cancel=cancel, **options)
session.bench = held
"""


def test_a_timing_says_that_it_is_unfinished_and_follows_a_promotion(page):
    flag = page.folder / "slow"
    page.kernel(
        "import time\ndef slow(x):\n"
        f"    if os.path.exists({str(flag)!r}):\n        time.sleep(0.03)\n"
        "    return (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype)"
    )
    page.run(HOLDS_THE_LAST_TIMING + CORRECT)
    lab = page.show("lab = workbench.Lab('quick_gelu', mine, **FEW)\nlab.show('Time')\nlab")
    lab.shows("some peers or inputs have not been timed")
    lab.photograph("unfinished")
    lab.open("Ship")
    lab.press("Save the report")
    lab.shows("before the timing had finished")
    saved = (page.folder / "quick_gelu_report_1.html").read_text()
    assert "TIMING UNFINISHED" in saved and "PASSED (partial)<" in saved
    assert ">PASSED<" not in saved and "the fastest peer" not in saved

    lab.open("Time")
    table = lab.root.locator("table", has_text="% of peak")
    column = table.locator("th").all_text_contents().index("production")
    production = table.locator("td").nth(column)
    page.run(
        "promotion = workbench.api.promote.plan_promotion('quick_gelu', slow, target='cpu')"
        "\npathlib.Path('slow').touch()\npromotion.write()\nassert promotion.is_written"
    )
    expect(production).to_have_text(re.compile(r"^([3-9]\d|\d{3})\S* ms"), timeout=PATIENCE)
    flag.unlink()


def test_the_model_lab_follows_a_plain_cell_and_closes_the_lab_of_an_earlier_run(page):
    page.kernel("%%kernel rms_norm\ndef norm(*args):\n    return layerops.rms_norm(*args)")
    page.run(
        "from models import tiny\nmodel = tiny(num_hidden_layers=1)\n"
        "def scale(x):\n    return -x\n"
        "def norm(x, weight, eps):\n    return scale(layerops.rms_norm(x, weight, eps))"
    )
    lab = page.show(
        "workbench.ModelLab(model, 'none +RMSNorm', swap={'rms_norm': norm}, target='cpu', "
        "new_tokens=0)"
    )
    lab.says("FAILED")
    lab.press("Open that layer in a Lab")
    page.notebook.lab(1).says("norm")
    page.run("def scale(x):\n    return x")
    expect(lab.verdict).to_have_count(1, timeout=PATIENCE)
    lab.says("PASSED")


# As on a busy machine: each script takes longer to load than anywidget allows.
SLOW_SCRIPTS = """
const Original = Blob;
window.Blob = class extends Original {
  constructor(parts, options) {
    const pause = "await new Promise((resolve) => setTimeout(resolve, 2500));";
    const isWidget = typeof parts?.[0] === "string" && parts[0].includes("export default");
    super(isWidget ? [pause, ...parts] : parts, options);
  }
};"""


def test_the_plots_follow_after_a_slow_reload(page):
    page.kernel("%%kernel quick_gelu\n" + CORRECT)
    lab = page.show("widgets.DiffPanel('quick_gelu', **FEW)")
    lab.shows("Error of output")
    correct = lab.plotted()
    page.page.keyboard.press("Control+s")
    page.page.get_by_text("Saving completed").wait_for()
    page.page.add_init_script(SLOW_SCRIPTS)
    page.page.reload()
    lab.shows("Error of output")
    page.kernel("%%kernel quick_gelu\n" + WRONG)
    lab.says("FAILED")
    expect(lab.root.locator(".workbench-grid .failed")).to_be_visible(timeout=PATIENCE)
    lab.shows("Error of output")
    assert lab.plotted() != correct
    page.page.evaluate("window.Blob = Object.getPrototypeOf(Blob), null")


@pytest.mark.parametrize("ending", ["restart", "crash"])
def test_no_verdict_outlives_its_kernel(served, ending):
    (page := served).write("kept.py", CORRECT)
    lab = page.show(WIDGETS + "widgets.AuthorPanel('quick_gelu', 'kept.py:mine', **FEW)")
    lab.says("PASSED")
    lab.root.locator("textarea").fill("# Not saved.")
    lab.shows("the verdict is for the file as last saved")
    [kernel] = page.notebook.server.children()
    if ending == "crash":
        kernel.kill()
        page.page.get_by_role("dialog").get_by_role("button").last.click()
    else:
        page.page.get_by_role("button", name="Restart the kernel", exact=True).click()
        page.page.get_by_role("button", name="Confirm Kernel Restart").click()
    lab.shows("The kernel behind this widget has stopped")
    lab.shows("# Not saved.")
    assert "PASSED" not in lab.root.text_content()
    lab.photograph(ending)
    psutil.wait_procs([kernel], PATIENCE / 1000)
    page.page.get_by_text("| Idle").wait_for()
