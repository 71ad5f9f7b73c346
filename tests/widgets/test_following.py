"""What counts as a change to a widget's arguments, in a shell with no browser."""

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell

import workbench
from workbench.candidates import cells
from workbench.candidates.pickling import fingerprint

START = """
import functools, torch, workbench
from workbench.widgets import VerdictPanel
FEW = {"target": "cpu", "dtype": "float32", "values": "normal", "shape": "rows=2"}
OWN = {"target": "cpu", "dtype": "float32", "values": "example"}
"""
KERNEL = "%%kernel quick_gelu\ndef gate(x):\n    return (SLOPE * x).sigmoid()\n"
KERNEL += "def NAME(x):\n    return x * gate(x)"


@pytest.fixture
def run():
    shell = InteractiveShell.instance()
    workbench.load_ipython_extension(shell)

    def run(source):
        result = shell.run_cell(source, store_history=True)
        result.raise_error()
        return result.result

    run(START)
    yield run
    for listener in [*cells.listeners]:
        listener.close()
    shell.reset()
    cells.kernels.clear()


@pytest.mark.parametrize(
    "arguments",
    [
        "'quick_gelu', plain, **FEW",
        "'quick_gelu', lambda x: plain(x), **FEW",
        "'quick_gelu', functools.partial(plain), **FEW",
        "Layer(), layer, example=(x,), **OWN",
    ],
)
def test_an_unrelated_cell_starts_nothing(run, arguments):
    run("def plain(x):\n    return x * (1.702 * x).sigmoid()")
    run("class Layer(torch.nn.Module):\n    def forward(self, x):\n        return plain(x)")
    run("layer, x = Layer(), torch.ones(2, 8)")
    report = run(f"panel = VerdictPanel({arguments})\npanel.wait()")
    run("outputs = [plain(x), layer(x)]")
    assert report.passed and run("panel.wait()") is report


def test_a_change_in_the_same_cell_counts_once_it_is_waited_for(run):
    run(KERNEL.replace("NAME", "mine"))
    run("SLOPE = 1.702\npanel = VerdictPanel('quick_gelu', **FEW)")
    assert run("panel.wait()").passed and not run("SLOPE = 2\npanel.wait()").passed
    assert not run("workbench.check('quick_gelu', 'mine', target='cpu', cases='')").passed


def test_each_kernel_cell_keeps_its_helper_until_an_ordinary_cell_replaces_it(run):
    run(KERNEL.replace("NAME", "correct").replace("SLOPE", "1.702"))
    run(KERNEL.replace("NAME", "wrong").replace("SLOPE", "2"))
    assert run("panel = VerdictPanel('quick_gelu', correct, **FEW)\npanel.wait()").passed
    run("def gate(x):\n    return x")
    assert run("panel.wait()").status == "failed"


def test_a_variable_of_the_widgets_own_cell_may_be_used_again(run):
    make = "panel = VerdictPanel(lambda x: x + 0, torch.abs, example=(x,), **OWN)"
    report = run(f"x = torch.ones(2, 8)\n{make}\npanel.wait()")
    run("x = -torch.ones(3)")
    assert report.passed and run("panel.wait()") is report


def test_a_reference_in_a_file_is_watched_and_a_closed_lab_keeps_no_verdict(tmp_path):
    (file := tmp_path / "reference.py").write_text("def f(x): return x + 0")
    options = {"example": torch.ones(2, 8), "target": "cpu", "values": "example"}
    panel = workbench.widgets.VerdictPanel(f"{file}:f", torch.abs, **options)
    assert panel.wait().passed
    file.write_text("def f(x): return -x")
    assert panel.wait().status == "failed"
    file.unlink()
    assert "cannot read" in panel.wait().reason
    panel.session.close()
    assert panel.wait() is None and "CLOSED" in panel.children[0].children[0].children[0].value


def test_a_fingerprint_sees_a_models_weights_and_settings():
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.LayerNorm(5)).bfloat16()
    seen = [fingerprint(model)]
    model(torch.ones(3).bfloat16())
    assert fingerprint(model) == seen[0]
    for change in (
        lambda: model[0].bias.data[-1].add_(1),
        lambda: model[0].weight.data.neg_(),
        lambda: setattr(model[1], "eps", 1.0),
    ):
        change()
        seen.append(fingerprint(model))
    assert len(set(seen)) == 4
