"""What production makes of the files that promoting leaves, intact or damaged."""

import itertools
import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

import layerops
import workbench
from layerops.dispatch.own_layers import own_layer
from layerops.dispatch.registry import OPS
from promoted_package import MANIFEST, SOURCE, STORED, TABLE, X, edit, ran, restart, ship, winner
from promoted_package import package as package
from promoted_package import stored as stored
from workbench.api.promote import plan_promotion
from workbench.api.tune import TuneReport


@pytest.fixture
def committed(monkeypatch):
    monkeypatch.setattr("workbench.jobs.promote.change.is_committed", lambda path: True)


def planned(tmp_path, source, reference="def layer(x):\n    return 2 * x\n", **options):
    (tmp_path / "layer.py").write_text(reference)
    (tmp_path / "kernel.py").write_text(source)
    options = {"example": (X,), "target": "cpu"} | options
    return plan_promotion("layer.py:layer", "kernel.py:mine", **options)


def rewrite(name, change):
    return lambda package: (package / name).write_text(change((package / name).read_text()))


BAD_KERNELS = {
    "truncated": rewrite(MANIFEST, lambda text: text[:40]),
    "conflicted": rewrite(MANIFEST, lambda text: f"<<<<<<< HEAD\n{text}=======\n{text}>>>>>>>\n"),
    "a list": rewrite(MANIFEST, lambda text: "[1]"),
    "newer": lambda package: edit(package / MANIFEST, format=99),
    "wrong type": lambda package: edit(package / MANIFEST, dtypes=None),
    "no coverage": lambda package: edit(package / MANIFEST, format=2),
    "no source": lambda package: (package / SOURCE).unlink(),
    "edited source": rewrite(SOURCE, lambda text: text.replace("1.702", "2")),
    "missing import": lambda package: ship(package, "import not_installed\n"),
    "exits": lambda package: ship(package, "raise SystemExit\n"),
    "broken package": rewrite("__init__.py", lambda text: "1 +"),
    "raises": lambda package: ship(package, "def mine(x):\n    raise RuntimeError('too big')\n"),
    "no such package": rewrite(
        "../my_kernels-0.dist-info/entry_points.txt", lambda text: text.strip() + ".gone.too"
    ),
    "unreadable entry point": rewrite(
        "../my_kernels-0.dist-info/entry_points.txt", lambda text: text.replace("=", "")
    ),
}


@pytest.mark.parametrize("damage", BAD_KERNELS.values(), ids=BAD_KERNELS)
def test_a_bad_kernel_costs_only_itself_and_says_so_once(stored, damage, caplog):
    damage(stored)
    for _ in range(2):
        result, name = ran(layerops.quick_gelu, X)
        torch.testing.assert_close(result, X * torch.sigmoid(1.702 * X))
        assert name == ran(layerops.silu_and_mul, torch.ones(2, 8))[1] == "numba"
    assert len(caplog.messages) == 1 and "is left out" in caplog.text


def test_files_as_other_systems_save_them(stored, caplog):
    for name in (MANIFEST, TABLE, SOURCE):
        content = (stored / name).read_bytes()
        (stored / name).write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
        (stored / f"._{name}").write_bytes(b"\0\5\26\7")
    assert ran(layerops.quick_gelu, X)[1] == "mine" and not caplog.messages


def test_a_layer_outlives_its_manifest(stored):
    (stored / "axpy.cpu.kernel.json").write_text("{")
    result, name = ran(own_layer("axpy"), X, X, 3.0)
    assert name == "reference" and torch.allclose(result, 4 * X)


def test_a_layer_of_format_1_takes_what_its_check_had(stored, caplog):
    """Its kernel has 0.5 written into it."""
    axpy, wide = own_layer("axpy"), torch.ones(5, 9).half()
    assert ran(axpy, wide, a=0.5, y=wide)[1] == "half"
    assert torch.allclose(axpy(X, X, 3.0), 4 * X)
    assert ran(axpy, X, X[:1], 0.5)[1] == ran(axpy, X[0], X[0], 0.5)[1] == "reference"
    (stored / "axpy.example").unlink()
    restart()
    assert torch.allclose(own_layer("axpy")(X, X, 3.0), 4 * X) and "promote it" in caplog.text


def test_a_layer_gets_only_what_its_check_covered(package, tmp_path):
    reference = """\
def layer(x, bias, a, shift=1, eps=1e-6):
    return (a * x.roll(shift, 0) + bias.view(3) + eps).to(x.dtype)
"""
    kernel = reference.replace("layer(x, bias, a, shift=1, eps=1e-6)", "mine(t, b, /, a, shift=1)")
    kernel = kernel.replace("x.", "t.").replace("bias", "b").replace("eps", "1e-6")
    bias = torch.ones(3)
    promotion = planned(tmp_path, kernel, reference, example=(X, bias, 0.5), cases="shift=5")
    promotion.write()
    assert "a 0.185 to 0.75, eps 1e-06, shift 1" in str(promotion)
    layer = own_layer("layer")
    for args, kwargs, expected in [
        ((X, bias, 0.5), {}, "mine"),
        ((), {"a": 0.6, "bias": bias, "x": X.repeat(4, 1)}, "mine"),
        ((X.half(), bias.half(), 0.5, 2, 1e-6), {}, "mine"),
        ((X, bias, 0.5), {"shift": 5}, "mine"),
        ((X, bias, 3.0), {}, "reference"),
        ((X, bias, 0.5), {"shift": 3}, "reference"),
        ((X, bias, 0.5), {"eps": 0.1}, "reference"),
        ((X[None], bias, 0.5), {}, "reference"),
        ((X[:, :1], bias, 0.5), {}, "reference"),
        ((X.half(), bias, 0.5), {}, "reference"),
        ((X.long(), bias, 0.5), {}, "reference"),
        ((torch._neg_view(X), bias, 0.5), {}, "reference"),
    ]:
        result, name = ran(layer, *args, **kwargs)
        assert name == expected, (args, kwargs)
        torch.testing.assert_close(result, layer.__wrapped__(*args, **kwargs))
    with pytest.raises(TypeError, match="multiple values"):
        layer(X, bias, 0.5, a=0.5)


def test_a_second_promotion_may_stop_anywhere(package, tmp_path, monkeypatch, committed, caplog):
    planned(tmp_path, "def mine(x):\n    return x + x\n").write()
    shutil.copytree(package, before := tmp_path / "before")
    edited = "def mine(x):\n    return x * 3\n", "def layer(x):\n    return 3 * x\n"
    promotion, factors, replace = planned(tmp_path, *edited), [], os.replace
    for count in itertools.count():
        steps = iter(range(count))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", lambda *paths, n=steps: [next(n), replace(*paths)])
            try:
                promotion.write()
                break
            except StopIteration:
                pass
        restart()
        (result, name), layer = ran(own_layer("layer"), X), own_layer("layer")
        assert name == "mine" and torch.allclose(result, layer(X.double()).float())
        factors.append(round(float(result[0, 0] / X[0, 0])))
        with monkeypatch.context() as patch:  # What it left is not work that could be lost.
            unchanged = lambda path: path.read_bytes() == (before / path.name).read_bytes()  # noqa: E731
            patch.setattr("workbench.jobs.promote.change.is_committed", unchanged)
            assert not promotion._change.conflict()
        shutil.rmtree(package)
        shutil.copytree(before, package)
    assert factors == sorted(factors) and set(factors) == {2, 3} and not caplog.messages
    assert {p.name for p in package.iterdir()} == {p.name for p in before.iterdir()}


def test_a_promotion_says_what_production_loses(package, tmp_path, committed, caplog):
    planned(tmp_path, "def mine(x, block=0):\n    return x + x\n").write()
    manifest = json.loads((package / "layer.cpu.kernel.json").read_text())
    TuneReport("layer", "mine", "cpu", manifest["digest"], 1, winners=[winner(3, 7)]).save()
    del manifest["reference_digest"]
    other = manifest | {"format": 1, "device": "hpu", "checked_on": "fake:hpu"}
    (package / "layer.hpu.kernel.json").write_text(json.dumps(other))
    edited = "def mine(x, block=0):\n    return x * 3\n", "def layer(x):\n    return 3 * x\n"
    promotion = planned(tmp_path, *edited)
    assert "runs untuned" in str(promotion) and "another reference" in str(promotion)
    promotion.write()
    assert ran(own_layer("layer"), X)[1] == "mine"
    assert "runs untuned" in caplog.text and "layer.hpu.kernel.json is left out" in caplog.text


def gpus_of(monkeypatch, op):
    """Those of some real ones on which a promoted kernel would run, with its manifest's family."""
    restart()
    found = {}
    for name, capability, kib in [
        ("T4", (7, 5), 64),
        ("A100", (8, 0), 163),
        ("H100", (9, 0), 227),
        ("B200", (10, 0), 227),
        ("RTX 5090", (12, 0), 99),
        ("gfx90a", (9, 0), 64),
        ("gfx942", (9, 4), 64),
    ]:
        chip = SimpleNamespace(
            shared_memory_per_block_optin=kib * 1024, gcnArchName=f"{name}:sramecc+:xnack-"
        )
        with monkeypatch.context() as patch:
            patch.setattr(torch.version, "hip", "7.0" if name.startswith("gfx") else None)
            patch.setattr(torch.cuda, "get_device_properties", lambda _, it=chip: it)
            patch.setattr(torch.cuda, "get_device_capability", lambda _, it=capability: it)
            patch.setattr(torch.cuda, "get_device_name", lambda _, it=name: it)
            for kernel in OPS[op].promoted():
                if kernel.runs_on(torch.device("cuda", 0)):
                    found[name] = kernel.document.source("kernel").stem.rpartition("__")[2]
    return found


@pytest.mark.parametrize(
    ("target", "hardware", "gpus"),
    [
        ("fake:rocm:gfx942", "", {"gfx942"}),
        ("fake:cuda:sm_80", "", {"A100", "H100", "B200"}),
        ("cuda", "T4, on node 3", {"T4"}),
    ],
)
def test_a_gpu_kernel_of_format_1_keeps_to_its_chips(stored, monkeypatch, target, hardware, gpus):
    edit(stored / "quick_gelu.cuda.kernel.json", checked_on=target, hardware=hardware)
    assert gpus_of(monkeypatch, "quick_gelu").keys() == gpus


def test_a_kernel_for_nvidia_leaves_amd_and_smaller_chips_alone(stored, monkeypatch):
    pytest.importorskip("triton")
    kernel = f"{STORED / 'quick_gelu__mine__rocm.py'}:mine"
    workbench.promote("quick_gelu", kernel, target="fake:cuda").assert_passed()
    assert gpus_of(monkeypatch, "quick_gelu") == {"H100": "cuda", "B200": "cuda", "gfx942": "rocm"}
