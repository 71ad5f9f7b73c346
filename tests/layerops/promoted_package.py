"""A package of promoted kernels, as if it were installed."""

import hashlib
import importlib
import json
import shutil
import sys

import pytest
import torch

import layerops
from conftest import ROOT, publish_package
from layerops.dispatch import documents, tuning_tables
from layerops.dispatch.hardware import hardware_name
from layerops.dispatch.registry import OPS
from layerops.logs import warn_once
from workbench.api.tune import TuneReport
from workbench.core.case import Case
from workbench.core.reports.shipping import Winner

STORED = ROOT / "tests" / "stored" / "promoted_1"
MANIFEST, TABLE = "quick_gelu.cpu.kernel.json", "quick_gelu.mine.tuning.json"
SOURCE = "quick_gelu__mine__cpu.py"
X = torch.linspace(-2, 2, 6).view(2, 3)


def restart():
    """Forget all that production has read, as a new process would."""
    for cached in (documents.folders, documents._every, tuning_tables.tuning_table, warn_once):
        cached.cache_clear()
    for op in OPS.values():
        op.promoted.cache_clear()
        op.for_device.cache_clear()
    for name in [name for name in sys.modules if name.startswith("my_kernels")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture
def package(tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    folder = publish_package(site)
    restart()
    yield folder
    restart()


@pytest.fixture
def stored(package):
    return shutil.copytree(STORED, package, dirs_exist_ok=True)


def ran(function, *args, **kwargs):
    """The result, and the implementation that gave it."""
    with layerops.record() as calls:
        result = function(*args, **kwargs)
    return result, list(calls)[-1][1]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def ship(package, source):
    (package / SOURCE).write_text(source)
    digest = hashlib.sha256(source.encode()).hexdigest()
    edit(package / MANIFEST, digest=digest)
    edit(package / TABLE, digest=digest)
    return digest


def winner(width, block, **fields):
    hardware = hardware_name(X.device)
    case = Case("float32").changed(width=width)
    return Winner(case, {"block": block}, 1.0, 2.0, hardware, ["float32"], (2, width), **fields)


def sweep(digest, *winners):
    return TuneReport("quick_gelu", "mine", "cpu", digest, 2, winners=list(winners))
