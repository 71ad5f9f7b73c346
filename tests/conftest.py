import gc
import itertools
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CORPUS = ROOT / "tests" / "corpus"
CORRECT = """\
import torch
from sibling import SLOPE

def mine(x):
    return x * torch.sigmoid(SLOPE * x)
"""


def pytest_configure():
    gc.set_threshold(50_000)  # At the default, a sixth of an import or a compilation goes to it.


def pytest_collection_finish():
    gc.freeze()  # IPython collects whenever a shell is reset, and would visit all that is imported.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report leaks at exit.


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch, tmp_path):
    for name in ("WORKBENCH_TARGET", "WORKBENCH_SEED", "WORKBENCH_MEMORY_GB"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WORKBENCH_HISTORY", str(tmp_path / "history.sqlite"))


@pytest.fixture(scope="session")
def compiled_adders():
    """Fills Numba's cache once. Every rank would otherwise compile the same kernel."""
    from layerops.collectives import sums

    for variant in itertools.product(sums.DTYPES, (2, 3, 4), (False, True)):
        sums.adder(*variant)


def corpus(file, function):
    return f"{CORPUS / file}.py:{function}"


def causes(report):
    return [cause.name for cause in report.failure.causes]


def publish_package(folder):
    """A package `my_kernels` with our entry point, as if installed once `folder` is on the path."""
    metadata = folder / "my_kernels-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my_kernels\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[layerops.kernels]\nmine = my_kernels\n")
    (folder / "my_kernels").mkdir()
    (folder / "my_kernels" / "__init__.py").touch()
    return folder / "my_kernels"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.suffix == ".ipynb":
            item.add_marker(pytest.mark.external)
        if item.path.name == "whole_model.ipynb":
            item.add_marker(pytest.mark.model)
    # The longest files first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: (not item.get_closest_marker("browser"), item.path.suffix == ".py"))
