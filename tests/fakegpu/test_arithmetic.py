"""The emulator's arithmetic, against what the ISAs say of the instructions that Triton emits."""

import math

import pytest
import torch

from emulation import A100, H100, MI300
from emulation import launch as launch

NAN, INF, TINY, LEAST = math.nan, math.inf, 2.0**-130, -(2**31)
ELEMENTWISE = """
at = tl.arange(0, 8)
a, b = tl.load(A + at, at < count), tl.load(B + at, at < count)
tl.store(Out + at, {expression}, at < count)
"""
PRODUCT = """
m, k, n = tl.arange(0, {rows})[:, None], tl.arange(0, 64), tl.arange(0, 16)[None, :]
a, b = tl.load(A + m * 0 + k[None, :]), tl.load(B + n * 0 + k[:, None])
total = tl.full([{rows}, 16], {start}, Out.dtype.element_ty)
tl.store(Out + m * 16 + n, {expression})
"""
HAS_H100 = (
    torch.cuda.is_available()
    and not torch.version.hip
    and torch.cuda.get_device_capability() == (9, 0)
)


def with_a_real_h100(rows):
    """The table, and the fake H100's rows again for the real one."""
    needs_one = pytest.mark.skipif(not HAS_H100, reason="needs an sm_90 GPU")
    again = [pytest.param("cuda", *row[1:], marks=needs_one) for row in rows if row[0] == H100]
    return rows + again


def dtypes_of(text):
    given, _, wanted = text.partition(" to ")
    return getattr(torch, given), getattr(torch, wanted or given)


def elementwise(launch, target, dtypes, expression, operands):
    given, wanted = dtypes_of(dtypes)
    a, b = (torch.tensor(operands[at], dtype=given) for at in (0, -1))
    body, out = ELEMENTWISE.format(expression=expression), torch.empty_like(a, dtype=wanted)
    return launch(body, target=target, A=a, B=b, Out=out, count=len(a))


def bits(tensor):
    """With every NaN alike."""
    signed = getattr(torch, f"int{8 * tensor.itemsize}")
    return torch.where(tensor != tensor, -1, tensor.view(signed)).tolist()


def assert_stored(outcome, expected):
    assert not outcome.fault, outcome.message
    out = outcome.tensors["Out"]
    assert bits(out) == bits(torch.tensor(expected, dtype=out.dtype)), out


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


@pytest.mark.parametrize(
    ("target", "dtypes", "expression", "given", "expected"), with_a_real_h100(DEFINED)
)
def test_an_operation_gives_the_chips_bits(launch, target, dtypes, expression, given, expected):
    assert_stored(elementwise(launch, target, dtypes, expression, given), expected)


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
def test_an_undefined_result_may_not_be_stored(launch, target, dtypes, expression, given, words):
    outcome = elementwise(launch, target, dtypes, expression, given)
    assert outcome.fault == "undefined"
    assert "Out[1] depends on" in outcome.message and words in outcome.message


# 2**14, and 63 products of 1. Beside the first, each is below the last of Hopper's 14 bits.
LOPSIDED = [[128.0] + [1.0] * 63] * 2
FP8, DOT = "float8_e4m3fn to float32", "tl.dot(a, b, total, out_dtype=total.dtype)"
PRODUCTS = [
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
]  # fmt: skip


@pytest.mark.parametrize(
    ("target", "dtypes", "rows", "expression", "operands", "start", "expected"),
    with_a_real_h100(PRODUCTS),
)
def test_a_product_sums_as_its_instruction_does(
    launch, target, dtypes, rows, expression, operands, start, expected
):
    given, wanted = dtypes_of(dtypes)
    a, b = (torch.tensor(operands[at]).to(given) for at in (0, -1))
    body = PRODUCT.format(rows=rows, start=start, expression=expression)
    outcome = launch(body, target=target, A=a, B=b, Out=torch.empty(rows, 16, dtype=wanted))
    assert_stored(outcome, [[expected] * 16] * rows)
