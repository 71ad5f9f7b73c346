"""The generated tests and the history in `stored` are as the first release wrote them."""

import runpy
import shutil
import sys

import pytest

import workbench
from conftest import ROOT

STORED = ROOT / "tests" / "stored"
pickled_code = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="a pickled function holds Python 3.11's bytecode"
)


def run_generated(name):
    module = runpy.run_path(STORED / "generated_1" / f"{name}.py")
    [test] = (value for key, value in module.items() if key.startswith("test_"))
    test()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("notebook_candidate", marks=pickled_code),  # A closure.
        pytest.param("own_layer", marks=pickled_code),  # Two modules, and an example.
        "built_in_op",  # `layerops.rms_norm` as gemma_rms_norm.
        "layer_of_a_model",  # The same mistake, with one implementation, as `e2e` hands it on.
    ],
)
def test_a_generated_test_still_shows_its_failure(name):
    with pytest.raises(AssertionError, match=r"^FAILED .* wrong values"):
        run_generated(name)


def test_a_generated_test_of_a_correct_implementation_passes():
    run_generated("named_implementation")


@pickled_code
@pytest.mark.parametrize(
    ("first_run", "target"),
    [(1, "cpu"), (3, "cpu"), (5, "fake:cuda")],
    ids=["closure", "module", "triton"],
)
def test_a_historys_pickled_candidates_get_their_verdicts_again(first_run, target, tmp_path):
    history = workbench.History(shutil.copy(STORED / "history_1_pickled.sqlite", tmp_path))
    for number, status in enumerate(("passed", "failed"), first_run):
        snapshot, run = history.snapshot(number), history.run(number)
        assert snapshot.pickled and (snapshot.digest, run.status) == (run.digest, status)
        report = workbench.check(run.op, snapshot, target=target, cases="float32")
        assert report.status == status
        assert report.passed or report.failure.first.kind == "wrong_values"
