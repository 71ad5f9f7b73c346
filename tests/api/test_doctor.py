"""What `workbench doctor` finds, and the fixes that it gives."""

import re
import sys

import pytest
import torch

import workbench
from workbench.api import doctor


@pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")
@pytest.mark.parametrize(
    ("brought", "present", "commands"),
    [
        (None, [], ["install 'triton>=3.6'"]),
        (None, ["triton"], []),
        ("triton-rocm", ["triton-rocm"], []),
        ("pytorch-triton-xpu", ["pytorch-triton-xpu"], []),
        ("triton-xpu", [], ["install triton-xpu==3.7.0"]),
        (
            "triton-rocm",
            ["triton", "triton-rocm"],
            ["uninstall --yes triton triton-rocm", "install triton-rocm==3.7.0"],
        ),
    ],
)
def test_the_doctor_leaves_each_build_of_torch_with_its_own_triton(
    tmp_path, monkeypatch, brought, present, commands
):
    def install(name, module, *fields):
        (info := tmp_path / f"{name.replace('-', '_')}-3.7.0.dist-info").mkdir()
        (info / "METADATA").write_text("\n".join([f"Name: {name}", "Version: 3.7.0", *fields]))
        (info / "top_level.txt").write_text(module)
        (tmp_path / module).mkdir(exist_ok=True)

    requirement = f'Requires-Dist: {brought}==3.7.0; platform_system == "Linux"'
    install("torch", "torch", "Requires-Dist: filelock", *[requirement] * bool(brought))
    install("kernel-workbench", "workbench")
    for name in present:
        install(name, "triton")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        patch.delitem(sys.modules, "triton", raising=False)
        findings = [doctor.Finding("", *row) for row in (*doctor._versions(), *doctor._fakes())]
    said = {each.name: each for each in findings}
    assert (said["fake:rocm"].found == "needs Triton") == (not present)
    fix = said["fake:rocm"].fix or said[present[0]].fix
    assert re.findall(r"-m pip (.*?)(?= &&|  #|$)", fix) == commands


def test_the_doctor_names_targets_and_too_many_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 999)
    said = str(workbench.doctor())
    assert all(words in said for words in ("a kernel ran", "fake:spyre", "OMP_NUM_THREADS"))
