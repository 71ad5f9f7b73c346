"""The Lab's copies of our kernels are users' files, and import from `layerops`."""

import pytest

import workbench
from conftest import ROOT


@pytest.mark.parametrize(("name", "target"), [("reference", "cpu"), ("triton", "fake:cuda")])
def test_a_copy_that_the_first_release_made_still_passes(name, target):
    address = f"{ROOT}/tests/stored/copies_1/rms_norm__{name}.py:rms_norm"
    workbench.check("rms_norm", address, target=target, cases="bf16").assert_passed()
