"""The CPU kernels load with any cache and CPU, and not at all under a torch they cannot read."""

import os
import shutil
import subprocess
import sys

import numba
import pytest
import torch
from numba.core import compiler

import layerops
from conftest import ROOT
from forked_python import python
from layerops.cpu.jit import compile_entry


@pytest.fixture
def is_compiled(monkeypatch, tmp_path):
    """Loads a kernel as a new process would, and says whether that took the compiler."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    compilations, compile_extra = [], compiler.compile_extra

    def counting(*args, **kwargs):
        compilations.append(1)
        return compile_extra(*args, **kwargs)

    def load(limit=5):
        def is_over(number: int):
            return number > limit

        compilations.clear()
        entry = compile_entry(is_over)
        assert (entry(limit), entry(limit + 1)) == (False, True)
        return bool(compilations)

    monkeypatch.setattr(compiler, "compile_extra", counting)
    return load


def zero_the_middle(path):
    """As a crash leaves a file: its length is right, and its pickle still loads."""
    content = path.read_bytes()
    at = content.find(b"\x7fELF") + 1 or len(content) // 2
    path.write_bytes(content[:at] + bytes(64) + content[at + 64 :])


DAMAGE = {
    "empty": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, 40),
    "zeroed": zero_the_middle,
    "gone": os.unlink,
    "folder gone": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_heals(is_compiled, tmp_path, pattern, damage):
    assert [is_compiled(), is_compiled()] == [True, False]
    [path] = tmp_path.rglob(pattern)
    damage(path)
    assert [is_compiled(), is_compiled()] == [True, False]


def test_an_entry_under_anothers_name_is_not_run(is_compiled, tmp_path):
    is_compiled(5), is_compiled(7)
    shutil.copy(*sorted(tmp_path.rglob("*.nbc")))
    assert [is_compiled(7), is_compiled(7)] == [True, False]


def test_a_full_disk_is_reported_and_the_kernel_runs(is_compiled, monkeypatch, caplog):
    def fill_up(*_):
        raise OSError(28, os.strerror(28))

    with monkeypatch.context() as full:
        full.setattr(os, "replace", fill_up)
        assert is_compiled() and is_compiled()
    [message] = caplog.messages
    assert "No space" in message
    assert [is_compiled(), is_compiled()] == [True, False]


@pytest.mark.external
def test_under_another_layout_the_reference_runs():
    script = """
import os, pytest, torch, layerops, layerops.cpu.jit, layerops.cpu.threads
from unittest import mock

real = torch._C.TensorBase._cdata.__get__
def moved(to):
    return mock.patch.object(torch.Tensor, "_cdata", property(to))

for change in (
    moved(lambda tensor: real(tensor) + 16),
    moved(lambda tensor: 8),
    mock.patch.object(torch._C._aoti, "unsafe_alloc_void_ptr_from_tensor", None),
    mock.patch.object(torch.Tensor, "storage_offset", lambda _: 0),
    mock.patch.object(torch._C, "_dispatch_keys", lambda _: mock.Mock(raw_repr=lambda: 12345)),
):
    if not os.fork():
        with change, layerops.record() as calls:
            out = layerops.rms_norm(torch.full((2, 8), 3.0), torch.ones(8), 0.0)
        assert calls == {("rms_norm", "reference"): 1}
        torch.testing.assert_close(out, torch.ones(2, 8))
        torch.testing.assert_close(layerops.rms_norm(-out, out[0], 0.0), -out)
        with pytest.raises(ValueError, match="numba kernel of rms_norm does not load"):
            layerops.use(rms_norm="numba")
        os._exit(0)
    assert os.wait()[1] == 0
"""
    python("-c", script)


@pytest.mark.external
@pytest.mark.parametrize("features", ["+avx2,+fma,+f16c", pytest.param("", marks=pytest.mark.slow)])
def test_on_an_older_cpu_and_with_nowhere_to_cache(tmp_path, features):
    shutil.copytree(
        ROOT / "kernels", tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["__pycache__"]
    )
    for folder in (path.parent for path in tmp_path.rglob("*.py")):
        (folder / "__pycache__").touch()  # A file in its place stops even root from writing.
    script = "import workbench\nfor op in ('layer_norm', 'gelu_and_mul', 'linear'):\n"
    script += "    workbench.check(op, 'numba', target='cpu').assert_passed()"
    unwritable = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), "/dev/null")
    cpu = (
        {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
        if os.uname().machine == "x86_64"
        else {}
    )
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"} | unwritable | cpu
    environment.pop("NUMBA_CACHE_DIR", None)
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)


def test_numba_kernels_come_from_the_disk_cache():
    script = "import torch, layerops; layerops.silu_and_mul(torch.ones(2, 8))"
    layerops.silu_and_mul(torch.ones(2, 8))
    python("-c", f"import numba.core.compiler as c; c.compile_extra = None; {script}")
