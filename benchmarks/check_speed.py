"""A warm check, beside the same cases in a fresh pytest process and in Triton's interpreter."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

import workbench

CORPUS = Path(__file__).parents[1] / "tests" / "corpus"
# The cheapest test that a user might write: no float64, guards or repeats.
TEST = """
import pytest, torch
from {module} import {function} as candidate
from workbench.cases.layouts import place_inputs
from workbench.core.case import Case
from workbench.jobs.check.kernel_loader import op_problem

problem = op_problem("rms_norm")

@pytest.mark.parametrize("text", {cases})
def test(text):
    case = Case.parse(text)
    values = place_inputs(problem.build(case), case.layout, torch.device("cpu")).inputs.values
    results = [problem.call(each, values) for each in (candidate, problem.reference)]
    torch.testing.assert_close(*results, rtol=0.05, atol=0.05, equal_nan=True)
"""


def seconds(call: Callable[[], object], times: int = 1) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(times))


def in_pytest(module: str, function: str, report: workbench.CheckReport, **more: str) -> None:
    cases = [str(result.case) for result in report.results]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_cases.py").write_text(TEST.format(**locals()))
        environment = os.environ | {"PYTHONPATH": str(CORPUS), **more}
        command = [sys.executable, "-m", "pytest", "-q"]
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)


def check(module: str, function: str, **options: object) -> workbench.CheckReport:
    return workbench.check("rms_norm", f"{CORPUS / module}.py:{function}", **options)


def pytorch_candidate() -> None:
    sound = "right_torch", "rms_norm__rounds_once"
    print(f"first check, with the worker's start: {seconds(lambda: check(*sound)):.2f} s")
    warm = seconds(lambda: check(*sound), 7)
    report = check(*sound)
    fresh = seconds(lambda: in_pytest(*sound, report), 3)
    print(f"warm check: {warm:.3f} s; fresh pytest: {fresh:.2f} s; {fresh / warm:.1f}x")
    for name in ("rms_norm__ignores_eps", "rms_norm__squares_in_half_precision"):
        print(f"{name}: {seconds(lambda name=name: check('wrong_torch', name), 5):.3f} s")
    time.sleep(1)  # For the last job's processes to end.
    family = psutil.Process().children(recursive=True)
    held = sum(process.memory_full_info().pss for process in family)
    print(f"{len(family)} idle processes hold {held / 1e6:.0f} MB")
    compiled = seconds(lambda: check(*sound, cases="bf16", compile=True), 5)
    print(f"one case with compile=True: {compiled:.2f} s")


def own_layer() -> None:
    def reference(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        wide = x.float()
        return weight * (wide * (wide.square().mean(-1, True) + eps).rsqrt()).to(x.dtype)

    candidate = f"{CORPUS}/right_torch.py:rms_norm__rounds_once"
    example = torch.randn(6, 576), torch.randn(576), 1e-6
    warm = seconds(lambda: workbench.check(reference, candidate, example=example), 7)
    print(f"warm check of the same as a layer of one's own: {warm:.3f} s")


def triton_candidate() -> None:
    sound = "right_triton", "rms_norm__one_block"
    ours = {}
    for exhaustive in (False, True):
        workbench.shutdown()
        with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
            workbench.check("rms_norm", "reference", target="fake:cuda")
            for state in ("nothing compiled", "compiled before"):
                start = time.perf_counter()
                report = check(*sound, target="fake:cuda", exhaustive=exhaustive)
                ours[f"exhaustive={exhaustive}, {state}"] = time.perf_counter() - start
    stock = seconds(lambda: in_pytest(*sound, report, TRITON_INTERPRET="1"))
    print(f"stock interpreter: {stock:.1f} s")
    for label, spent in ours.items():
        print(f"{label}: {spent:.2f} s; {stock / spent:.1f}x")


if __name__ == "__main__":
    pytorch_candidate()
    own_layer()
    triton_candidate()
