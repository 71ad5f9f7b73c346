"""`workbench doctor`: what this machine can do, and how to fix what it cannot."""

import json
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, distribution, version
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from workbench.core.chips import CHIPS
from workbench.core.reports.installation import DoctorData, Finding
from workbench.core.resources import usable_cores
from workbench.core.targets import Target, fake_names
from workbench.core.tracebacks import headline
from workbench.devices import triton_package
from workbench.views import text

Rows = Iterator[tuple[str, str, str]]  # What was looked for, what was found, and the fix.
_NAME = "kernel-workbench"
# What each extra is for, and the packages that show that it is there.
_EXTRAS = {
    "check": ("check and bench", ("cloudpickle", "ml_dtypes", "psutil", "safetensors")),
    "models": ("e2e", ("transformers", "pillow")),
    "lab": ("the notebooks", ("jupyterlab", "ipywidgets", "anywidget", "plotly")),
    "ray": ("clusters", ("ray",)),
}


class DoctorReport(DoctorData):
    __repr__ = text.doctor_text


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def install_command(extra: str) -> str:
    """For this very copy: pip then reads the extra from what is installed, or from its folder."""
    origin = json.loads(distribution(_NAME).read_text("direct_url.json") or "{}")
    pip = [sys.executable, "-m", "pip", "install"]
    if "dir_info" in origin:
        editable = ["--editable"] * bool(origin["dir_info"].get("editable"))
        folder = url2pathname(urlsplit(origin["url"]).path)
        return shlex.join([*pip, *editable, f"{folder}[{extra}]"])
    return shlex.join([*pip, f"{_NAME}[{extra}]=={version(_NAME)}"])


def _versions() -> Rows:
    yield "python", platform.python_version(), ""
    for package in (_NAME, "torch", "numba"):
        yield package, _version(package) or "missing", ""
    if len(tritons := triton_package.installed()) > 1:
        yield "triton", f"{' and '.join(tritons)} have overwritten each other", triton_package.fix()
    else:
        yield from ((name, found, "") for name, found in tritons.items())
    for extra, (purpose, packages) in _EXTRAS.items():
        if missing := ", ".join(each for each in packages if not _version(each)):
            yield f"[{extra}]", f"missing {missing}, for {purpose}", install_command(extra)
        else:
            yield f"[{extra}]", ", ".join(f"{each} {_version(each)}" for each in packages), ""
    default = "clang++" if sys.platform == "darwin" else "g++"
    compiler = shutil.which(os.environ.get("CXX") or default)
    fix = "" if compiler else "install g++, or name another in CXX"
    yield "C++ compiler", compiler or "missing, for torch.compile", fix


def _devices() -> Rows:
    import torch

    import layerops
    from layerops.dispatch.hardware import hardware_name

    x = torch.ones(2, 64)
    with layerops.use(rms_norm="numba"):
        torch.testing.assert_close(layerops.rms_norm(3 * x, x[0], 0.0), x)
    abilities = torch.backends.cpu.get_cpu_capability()
    yield "cpu", f"{hardware_name(x.device)}, {abilities}; a kernel ran", ""
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        for index in range(torch.accelerator.device_count()):
            name = f"{'rocm' if torch.version.hip else accelerator.type}:{index}"
            yield name, hardware_name(torch.device(accelerator.type, index)), ""
    elif tool := shutil.which("nvidia-smi") or shutil.which("rocm-smi"):
        found = f"{Path(tool).name} is here, but torch {torch.__version__} finds no GPU"
        yield "cuda, rocm", found, "install torch's build for this GPU and driver"
    else:
        yield "cuda, rocm", "no GPU", "use a fake target, or --cluster"


def _fakes() -> Rows:
    for family in dict.fromkeys(Target(name).family for name in fake_names()):
        chips = [chip.name for chip in CHIPS.values() if chip.family == family]
        if chips and not find_spec("triton"):
            yield f"fake:{family}", "needs Triton", triton_package.fix()
        else:
            yield f"fake:{family}", ", ".join(chips) or "ready", ""
    yield "meta", "ready", ""


def _threads() -> Rows:
    import torch

    cores, threads = usable_cores(), torch.get_num_threads()
    yield "cores", str(cores), ""
    fix = f"more threads than cores disturb timings: export OMP_NUM_THREADS={cores}"
    yield "torch, layerops", str(threads), fix * (threads > cores)


def doctor() -> DoctorReport:
    """It fails only if `layerops` itself cannot run."""
    findings = [Finding("Versions", *row) for row in _versions()]
    try:
        topics = {"Targets": [*_devices(), *_fakes()], "Threads": _threads()}
        findings += [Finding(topic, *row) for topic, rows in topics.items() for row in rows]
    except Exception as error:
        fix = "pip install --upgrade torch numba"
        findings.append(Finding("Targets", "cpu", headline(error), fix, is_fatal=True))
    return DoctorReport(findings)
