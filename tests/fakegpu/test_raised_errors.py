"""On a fake device the headline says what ran, and catching a fault does not hide it."""

import contextlib

import pytest
import torch

import workbench
from conftest import CORPUS, corpus
from models import tiny

ONE = "float32 values=example weights=example"


def doubling(name, *arguments, **options):
    reference, candidate = (corpus("swallowing_triton", f) for f in ("double_in_torch", name))
    options = {"target": "fake:cuda", "cases": ONE} | options
    return workbench.check(reference, candidate, example=(torch.ones(6, 40), *arguments), **options)


def headline(report):
    return str(report).splitlines()[0]


@pytest.mark.parametrize(
    ("how", "catch", "kind"),
    [
        ("overrun", "bare", "out_of_bounds"),
        ("overrun", "finally", "out_of_bounds"),
        ("overrun", "another kernel", "out_of_bounds"),
        ("overrun", "another error", "out_of_bounds"),
        ("bad source", "BaseException", "compile_error"),
        ("assertion", "bare", "assertion"),
        ("too many warps", "Exception", "out_of_resources"),
        ("precompiled", "Exception", "out_of_resources"),
        ("never fitting", "BaseException", "compile_error"),
        ("missing argument", "Exception", "raised"),
    ],
)
def test_a_swallowed_fault_fails(how, catch, kind):
    first = doubling("hiding", how, catch).failure.first
    assert first.kind == kind
    assert f"caught at {CORPUS / 'swallowing_triton.py'}, line" in first.detail


def test_a_kernel_that_does_not_fit_fails_every_case():
    cases = [ONE, "float32 values=normal"]
    report = doubling("hiding", "too many warps", "Exception", cases=cases, keep_going=True)
    assert [result.kind for result in report.results] == ["out_of_resources"] * 2


@pytest.mark.parametrize(
    ("how", "catch"), [("assembly", "bare"), ("assembly", "finally"), ("stream", "Exception")]
)
def test_a_swallowed_gap_in_the_emulator_has_no_verdict(how, catch):
    report = doubling("hiding", how, catch)
    assert report.status == "could_not_run"
    assert "cannot emulate" in report.reason


@pytest.mark.parametrize("candidate", [("launch", "tuned"), ("tuned_by_hand",)])
def test_a_configuration_that_does_not_fit_may_give_way_to_another(candidate):
    report = doubling(*candidate)
    report.assert_passed()
    assert "_double was dropped for another: it needs 2,048 of threads" in str(report)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("double_in_torch", "; no kernel ran, only torch on the CPU"),
        ("only_empty_grids", "; no kernel ran, only torch on the CPU"),
        ("only_for_many_rows", "; _double ran in only 1 of 2 calls, and torch in the rest"),
        ("unless_empty", "; _double ran"),
    ],
)
def test_the_headline_says_what_ran(name, words):
    report = doubling(name, cases=[f"float32 x.0={rows}" for rows in (0, 1, 6)])
    report.assert_passed()
    assert headline(report).endswith(words)
    assert "compiled for" not in str(report)


def vendors_function(x):
    from habana_frameworks.torch.hpex import fused

    return fused(x) + x


def under_autocast(x):
    with torch.autocast("hpu"):
        return 2 * x


@pytest.mark.parametrize(
    ("target", "attempt", "status", "words"),
    [
        ("fake:hpu", vendors_function, "could_not_run", "is a mock"),
        ("fake:hpu", under_autocast, "could_not_run", "autocast"),
        ("fake:hpu", lambda x: x.to("cuda"), "could_not_run", "uses the device cuda"),
        ("fake:hpu", lambda x: x.double(), "failed", "has no float64"),
        ("fake:hpu", lambda x: x * torch.ones(40), "failed", "hpu:0 and cpu"),
        ("fake:hpu", lambda x: torch.ones(1, dtype=torch.double, device="hpu"), "passed", "torch"),
        ("meta", lambda x: x.data_ptr(), "could_not_run", "address"),
        ("meta", lambda x: x.sum().item(), "could_not_run", "needs values"),
    ],
)
def test_other_fake_devices_remember_too(target, attempt, status, words):
    def candidate(x):
        with contextlib.suppress(BaseException):
            attempt(x)
        return 2 * x

    example = (torch.ones(6, 40),)
    report = workbench.check(lambda x: x + x, candidate, example=example, target=target, cases=ONE)
    assert report.status == status
    assert words in str(report)


@pytest.mark.e2e
def test_a_swallowed_fault_fails_a_model():
    swap = {"rms_norm": corpus("swallowing_triton", "norm_after_an_overrun")}
    options = {"target": "fake:cuda", "enforce_eager": True, "new_tokens": 0, "on_progress": None}
    report = workbench.e2e(tiny(num_hidden_layers=1), "none +RMSNorm", swap=swap, **options)
    assert report.status == "failed"
    assert "is out of bounds" in report.layers[0].fault
