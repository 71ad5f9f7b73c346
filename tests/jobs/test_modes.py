"""`compile=True`, and the other modes in which a kernel is called."""

import pytest
import torch

import workbench
from conftest import corpus
from workbench.jobs.check import modes


def check(name, **options):
    return workbench.check(
        "quick_gelu", corpus("registered", name), target="cpu", dtypes="fp32", **options
    )


@pytest.mark.external
def test_an_honest_op_passes_in_every_mode():
    report = check("honest", compile=True)
    report.assert_passed()
    assert "modes: eager, opcheck, compiled, exported" in str(report)
    assert check("honest")  # It can be registered again.


@pytest.mark.external
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("hides_a_write", "wrong_schema"),
        ("hides_an_alias", "wrong_schema"),
        ("has_a_wrong_fake", "wrong_fake"),
        ("breaks_the_graph", "does_not_compile"),
    ],
)
def test_what_works_only_in_eager_mode_is_caught(name, kind):
    assert check(name)
    assert check(name, compile=True).failure.first.kind == kind


@pytest.mark.external
def test_named_implementations_and_modules_compile():
    workbench.check("rms_norm", "numba", target="cpu", cases="bf16", compile=True).assert_passed()
    layer, x = torch.nn.LayerNorm(8), torch.randn(3, 8)
    workbench.check(
        layer, layer, example=x, target="cpu", cases="fp32", compile=True
    ).assert_passed()


def test_a_fake_target_cannot_vouch_for_compiling():
    report = workbench.check("rms_norm", "reference", target="fake:hpu", cases="bf16", compile=True)
    assert report.status == "could_not_run"


@pytest.mark.external
def test_a_notebooks_lambda_compiles():
    notebook = {"__name__": "__main__"}
    exec("import torch\nSLOPE = 1.702\nmine = lambda x: x * torch.sigmoid(SLOPE * x)", notebook)
    options = {"target": "cpu", "cases": "fp32 mode=compiled"}
    workbench.check("quick_gelu", notebook["mine"], **options).assert_passed()


def test_a_graph_replay_leaves_an_input_that_the_result_is_a_view_of(monkeypatch):
    class Graph:
        def replay(self):
            pass

    monkeypatch.setattr(modes, "captured", lambda call: (Graph(), call()))
    given = torch.arange(1.0, 25).view(3, 8)
    x = given.clone()
    view, fresh = modes.CALLERS["graph"](lambda x: (x[:, 1:].t(), x + 1), x)
    assert torch.equal(x, given) and torch.equal(view, given[:, 1:].t())
    assert not fresh.any()  # The graph did not make it.
