"""The products and attention on a fake GPU: unusual inputs, and those that are left to torch."""

import pytest
import torch

import layerops
import workbench
from conftest import ROOT
from forked_python import python
from layerops.dispatch.registry import OPS


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def words(*shape):
    random = torch.Generator().manual_seed(0)
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, generator=random)


def attending(queries, keys, size=64, causal=True, scale=0.1):
    k, v = noise(2, 1, 2, keys, size)
    return noise(1, 4, queries, size), k, v, causal, scale


def quantised(inputs, groups):
    return words(inputs, 5), noise(groups, 40), words(groups, 5)


@pytest.mark.sweep
@pytest.mark.parametrize("op", ["awq_gemm", "attention"])
def test_the_kernels_that_split_their_sums_pass_and_repeat(op):
    report = workbench.check(op, "triton", target="fake:cuda", dtypes="bf16")
    report.assert_passed()
    assert report.repeats
    assert len({kernel.name for kernel in report.observations.kernels}) == 2


@pytest.mark.slow
def test_an_ops_blocks_can_be_tuned():
    space = {"block_rows": [1, 16], "warps": 2}
    report = workbench.tune("linear", "triton", space, target="fake:cuda", dtypes="bf16")
    assert len(report.valid_configs) == 2


UNUSUAL = {
    "no keys": ("attention", attending(3, 0, causal=False)),
    "a negative scale": ("attention", attending(19, 37, scale=-0.3)),
    "no scale": ("attention", attending(19, 37, scale=0.0)),
    "an odd head": ("attention", attending(19, 37, size=37)),
    "a huge head": ("attention", attending(2, 5, size=576)),
    "splits that some rows do not see": ("attention", attending(150, 600)),
    "no inputs": ("linear", (noise(3, 0), noise(5, 0), noise(5))),
    "groups of 20": ("awq_gemm", (noise(13, 60), *quantised(60, 3))),
    "an empty weight": ("awq_gemm", (noise(13, 0), *quantised(0, 1))),
    "groups of 3": ("awq_dequantize", quantised(12, 4)),
}


@pytest.mark.parametrize(("op", "args"), UNUSUAL.values(), ids=UNUSUAL)
def test_a_kernel_asked_for_by_name_takes_every_valid_input(op, args):
    def by_name(*args):
        with layerops.use(**{op: "triton"}):
            return getattr(layerops, op)(*args)

    case = "bf16 values=example weights=example"
    workbench.check(
        OPS[op].spec.reference, by_name, example=args, target="fake:cuda", cases=case
    ).assert_passed()


@pytest.mark.parametrize(
    ("op", "case", "is_ours"),
    [
        ("linear", "rows=1", True),
        ("linear", "rows=257", False),
        ("attention", "queries=1", True),
        ("attention", "queries=37 keys=37", False),
    ],
)
def test_by_default_torch_gets_the_inputs_that_it_runs_faster(op, case, is_ours):
    report = workbench.check(op, target="fake:cuda", cases=f"bf16 {case}")
    report.assert_passed()
    assert bool(report.observations.kernels) == is_ours


@pytest.mark.external
@pytest.mark.parametrize(
    "call",
    [
        "the_largest_blocks_fit 7 5 64",
        "the_largest_blocks_fit 8 9 99",
        *(
            pytest.param(f"every_block_fits {chip}", marks=pytest.mark.slow)
            for chip in ("7 0 96", "7 5 64", "8 6 99", "12 0 99")
        ),
        "what_cannot_be_built_goes_to_torch",
        "a_bad_cache_heals",
    ],
)
def test_on_a_small_chip_or_with_a_bad_cache(call):
    python(ROOT / "tests" / "layerops" / "small_chips.py", *call.split())
