"""The emulator's arithmetic, against what the ISAs say of the instructions that Triton emits."""

import math

import pytest
import torch

import workbench

H100, A100, MI300 = "fake:cuda", "fake:cuda:sm_80", "fake:rocm"
NAN, INF, TINY, LEAST = math.nan, math.inf, 2.0**-130, -(2**31)
SOURCE = """\
from math import inf, nan
import torch, triton, triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def kernel(A, B, Out, count):
    at = tl.arange(0, 8)
    a, b = tl.load(A + at, at < count), tl.load(B + at, at < count)
    tl.store(Out + at, {expression}, at < count)

def bits(tensor):
    signed = getattr(torch, f"int{{8 * tensor.itemsize}}")
    return torch.where(tensor != tensor, -1, tensor.view(signed))

def candidate(x):
    a, b = (torch.tensor(each, dtype=torch.{given}, device="cuda") for each in {operands})
    out = torch.empty_like(a, dtype=torch.{wanted})
    kernel[(1,)](a, b, out, len(a))
    return bits(out)

def reference(x):
    return bits(torch.tensor({expected}, dtype=torch.{wanted}))
"""
PRODUCT = """\
import torch, triton, triton.language as tl

@triton.jit
def kernel(A, B, Out):
    m, k, n = tl.arange(0, {rows})[:, None], tl.arange(0, 64), tl.arange(0, 16)[None, :]
    a, b = tl.load(A + m * 0 + k[None, :]), tl.load(B + n * 0 + k[:, None])
    total = tl.full([{rows}, 16], {start}, Out.dtype.element_ty)
    tl.store(Out + m * 16 + n, {expression})

def candidate(x):
    a, b = (torch.tensor(each, device="cuda").to(torch.{given}) for each in {operands})
    out = torch.empty({rows}, 16, dtype=torch.{wanted}, device="cuda")
    kernel[(1,)](a, b, out)
    return (out.double() * 2**20).long()

def reference(x):
    return torch.full([{rows}, 16], int({expected} * 2**20))
"""


@pytest.fixture
def checked(tmp_path):
    def check(source, target, dtypes, **fields):
        given, _, wanted = dtypes.partition(" to ")
        path = tmp_path / "kernel.py"
        path.write_text(source.format(given=given, wanted=wanted or given, **fields))
        pair, case = (f"{path}:reference", f"{path}:candidate"), "float32 values=example"
        return workbench.check(*pair, example=(torch.ones(2),), target=target, cases=case)

    return check


FLOATS = [200.0, -200.0, 300.7, -3.0, 40_000.0, NAN]
DEFINED = [
    # A cast saturates in its register, of 16 or 32 bits, and a store keeps the low bits.
    (H100, "float32 to int8", "a", [FLOATS], [-56, 56, 44, -3, -1, 0]),
    (H100, "float32 to uint8", "a", [FLOATS], [200, 0, 44, 0, 64, 0]),
    (H100, "float32 to int16", "a", [FLOATS], [200, -200, 300, -3, 32_767, 0]),
    (H100, "float32 to int32", "a", [[INF, -3e9, NAN, -1.9]], [2**31 - 1, LEAST, 0, -1]),
    (H100, "float32 to int64", "a", [[INF, NAN]], [2**63 - 1, -(2**63)]),
    (H100, "float64 to int32", "a", [[NAN, 1e30]], [LEAST, 2**31 - 1]),
    (MI300, "float32 to int8", "a", [FLOATS], [-56, 56, 44, -3, 64, 0]),
    (MI300, "float32 to uint8", "a", [FLOATS], [200, 56, 44, 253, 64, 0]),
    (MI300, "float32 to int16", "a", [FLOATS], [200, -200, 300, -3, -25_536, 0]),
    # What is undefined may be dropped.
    (H100, "float32", "tl.where(a < 128, a.to(tl.int8), 127)", [[200.0, 5.5]], [127, 5]),
    (H100, "int32", "tl.where(b < 32, a << b, 0)", [[1, 1], [31, 32]], [LEAST, 0]),
    (H100, "int32", "(a >> b) * (b < 32)", [[-8, 8], [2, 40]], [-2, 0]),
    (H100, "int32", "a // b * 10 + a % b", [[-7, 7, 7], [2, -2, -1]], [-31, -29, -70]),
    # Fp8.
    (H100, "float32", "a.to(tl.float8e4nv).to(tl.float32)", [[INF, -500, NAN]], [448, -448, NAN]),
    (MI300, "float32", "a.to(tl.float8e4b8).to(tl.float32)", [[INF, -500]], [240, -240]),
    (A100, "float32", "a.to(tl.float8e5, 'rtz').to(tl.float32)", [[INF, 1.9]], [INF, 1.75]),
    (H100, "float8_e5m2 to bfloat16", "a", [[-INF, 1.5, 2.0**-16]], [-65_536, 1.5, 2.0**-16]),
    (MI300, "float8_e4m3fn to bfloat16", "a", [[NAN, 2.0**-9]], [480, 2.0**-9]),
    (MI300, "float16", "a * b.to(tl.float8e5).to(a.dtype)", [[6e4, INF], [2, 2]], [65_504, INF]),
    (MI300, "float16", "a * b", [[6e4, 1], [2, 2]], [INF, 2]),
    # Remainders: 2**30 / 3 is rounded up by 10.67.
    (H100, "float32", "a % b", [[2.0**30, -7, 5], [3, 2, INF]], [-32, -1, 5]),
    (MI300, "float32", "a % b", [[2.0**30, -7, 5], [3, 2, INF]], [1, -1, 5]),
    # Zeros and NaN.
    (H100, "float32", "tl.maximum(a, b)", [[-0.0, 0.0, NAN], [0.0, -0.0, 1]], [0.0, 0.0, 1]),
    (H100, "float32", "tl.minimum(a, b)", [[-0.0, 0.0], [0.0, -0.0]], [-0.0, -0.0]),
    (H100, "float32", "tl.clamp(a, -3.0, 3.0)", [[NAN, -5]], [3, -3]),
    (A100, "float32", "tl.clamp(a, -3.0, 3.0)", [[NAN, -5]], [-3, -3]),
    # Subnormals.
    (H100, "float32", "tl.rsqrt(a)", [[TINY, 4]], [INF, 0.5]),
    (MI300, "float32", "tl.exp2(a)", [[-130, -126]], [0, 2.0**-126]),
    (H100, "float32", "tl.sqrt_rn(a) + tl.ceil(a)", [[TINY, 4]], [2.0**-65, 6]),
    (H100, "float32", "libdevice.mul_rn(a, b)", [[2.0**-65, 3], [2.0**-65, 3]], [0, 9]),
    (H100, "float32", "libdevice.fast_dividef(a, b)", [[2.0**127, 1], [2.0**127, 4]], [0, 0.25]),
    (H100, "float32", "tl.atomic_add(A + at, b, at < count) * 0 + tl.load(A + at, at < count)",
     [[TINY, 1], [TINY, 1]], [0, 2]),
    # Where it rounds.
    (H100, "float32", "tl.exp(a) == tl.exp2(a * 1.4426950408889634)", [[80, -70.3]], [1, 1]),
    (H100, "float32", "tl.sum(a)", [[2**24, 1, 0, 0, -(2**24), 0, 0, 0]], [1] * 8),
    (H100, "float64", "tl.fma(a, b, -(a * b))", [[1 + 2.0**-30, 3]], [2.0**-60, 0]),
    (H100, "float64", "libdevice.round(a)", [[0.49999999999999994, -2.5]], [0, -3]),
]  # fmt: skip


def assert_identical(report):
    report.assert_passed()
    assert report.identical_share == 1


def operands(given):
    return [given[0], given[-1]]


@pytest.mark.parametrize(
    ("target", "dtypes", "expression", "given", "expected"),
    sorted(DEFINED, key=lambda row: row[0]),
)
def test_an_operation_gives_the_chips_bits(checked, target, dtypes, expression, given, expected):
    fields = {"expression": expression, "operands": operands(given), "expected": expected}
    assert_identical(checked(SOURCE, target, dtypes, **fields))


@pytest.mark.parametrize(
    ("target", "dtypes", "expression", "given", "words"),
    [
        (H100, "int32", "a << b", [[1, 1], [1, 32]], "a shift of 32 bits"),
        (H100, "int32", "a >> b", [[1, 1], [1, -1]], "a shift of 32 bits"),
        (H100, "uint8", "a >> b", [[1, 1], [1, 8]], "a shift of 8 bits"),
        (H100, "int32", "a // b", [[1, LEAST], [1, -1]], "the least integer by -1"),
        (H100, "float32", "a.to(tl.int8).to(tl.float32)", [[1, 200]], "its cast to int8"),
        (H100, "float32", "tl.clamp(a, b, 1.0)", [[0, 0], [0, 2]], "a clamp with no range"),
        (H100, "int32", "tl.atomic_add(A + at, b, at < 1)", [[1, 1]], "masked in the atomic"),
        (MI300, "float32 to int64", "a", [[1, 1e30]], "its cast to int64"),
    ],
)
def test_an_undefined_result_may_not_be_stored(checked, target, dtypes, expression, given, words):
    fields = {"expression": expression, "operands": operands(given), "expected": [0, 0]}
    first = checked(SOURCE, target, dtypes, **fields).failure.first
    assert first.kind == "undefined"
    assert "Out[1] depends on" in first.detail and words in first.detail


def test_an_unclamped_quantiser_fails_and_the_report_says_why(checked):
    fields = {"expression": "a * 64", "operands": operands([[1, 3]]), "expected": [64, 127]}
    report = checked(SOURCE, H100, "float32 to int8", **fields)
    assert "is -64, not 127" in report.failure.first.detail
    assert "the chip does not clamp it" in str(report)


# 2**14, and 63 products of 1. Beside the first, each is below the last of Hopper's 14 bits.
LOPSIDED = [[128.0] + [1.0] * 63] * 2
FP8, DOT = "float8_e4m3fn to float32", "tl.dot(a, b, total, out_dtype=total.dtype)"


@pytest.mark.parametrize(
    ("target", "dtypes", "rows", "expression", "given", "start", "expected"),
    [
        (H100, FP8, 64, DOT, LOPSIDED, 0, 2**14),
        (H100, FP8, 64, DOT, [[1.0] * 64], 2**14, 2**14),
        (H100, FP8, 64, "total + tl.dot(a, b)", [[1.0] * 64], 2**14, 2**14 + 64),
        (H100, FP8, 64, "tl.dot(a, b, max_num_imprecise_acc=32)", LOPSIDED, 0, 2**14 + 32),
        (H100, FP8, 64, "tl.dot(a, b, max_num_imprecise_acc=0)", LOPSIDED, 0, 2**14 + 63),
        (H100, FP8, 16, DOT, LOPSIDED, 0, 2**14 + 63),
        (H100, "float16", 16, DOT, [[1.0 * (k % 16 == 0) for k in range(64)]], 2048, 2048),
        (H100, "int8 to int32", 16, DOT, [[1] * 64], 2**31 - 2, 2**31 - 1),
        (H100, "int8 to int32", 64, DOT, [[1] * 64], 2**31 - 2, LEAST + 62),
        (H100, "float32", 16, "tl.dot(a, b, input_precision='bf16x3')",
         [[1 + 2.0**-17] + [0.0] * 63, [1.0] * 64], 0, 1 + 2.0**-17),
        (MI300, "float8_e4m3fnuz to float32", 64, DOT, LOPSIDED, 0, 2**14 + 63),
    ],
)  # fmt: skip
def test_a_product_sums_as_its_instruction_does(
    checked, target, dtypes, rows, expression, given, start, expected
):
    fields = {"expression": expression, "operands": operands(given), "expected": expected}
    assert_identical(checked(PRODUCT, target, dtypes, rows=rows, start=start, **fields))
