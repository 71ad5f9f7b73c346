"""Drops each mask, cast, stride and eps of our own kernels in turn. The check must notice."""

import re

import pytest

import workbench
from conftest import ROOT

NORMS = ("layer_norm", "fused_add_rms_norm", "gemma_rms_norm")
# For each kernel: its files, the ops that between them run all of it, and its target.
KERNELS = {
    "gpu norms": (("gpu/norms", "ops/rms_norm/gpu", "ops/layer_norm/gpu"), NORMS, "fake:cuda"),
    "gpu activations": (("ops/activations/gpu",), ("silu_and_mul",), "fake:cuda"),
    "gpu rotary": (("ops/rotary_embedding/gpu",), ("rotary_embedding",), "fake:cuda"),
    "gpu linear": (("ops/linear/gpu",), ("linear",), "fake:cuda"),
    "gpu awq": (("ops/awq/gpu",), ("awq_dequantize", "awq_gemm"), "fake:cuda"),
    "gpu attention": (("ops/attention/gpu",), ("attention",), "fake:cuda"),
    "cpu norms": (("cpu/norms", "ops/rms_norm/cpu", "ops/layer_norm/cpu"), NORMS, "cpu"),
    "cpu activations": (("ops/activations/cpu",), ("gelu_and_mul",), "cpu"),
    "cpu rotary": (("ops/rotary_embedding/cpu",), ("rotary_embedding",), "cpu"),
}
MUTATIONS = (
    (r", mask=([^()]|\([^()]*\))*(?=\))", ""),
    (r", other=0\.0", ""),
    (r", input_precision=\"ieee\"", ""),
    (r"\.to\(tl\.float32\)", ""),
    (r"(?<=program_id\(0\))\.to\(tl\.int64\)|(?<=// across\))\.to\(tl\.int64\)", ""),
    (r"(?<=row \* )(residual_|other_)?stride|(?<=index \* )stride(?=,| \+ size)", "width"),
    (r"(?<=token \* )(query|key)_stride", r"\1_heads * SIZE"),
    (r"(?<=head \* )head_stride", "SIZE"),
    (r"(?<=position \* )cache_stride", "2 * PAIRS"),
    (r"(?<=head \* )step(?=,)", "target_step"),
    (r" \+ (tl\.cast\(eps, tl\.float32\)|eps)", ""),
    (r"(weight|bias|positions)\.contiguous\(\)", r"\1"),
    (r"min\(at, (stop|pairs) - LANES\)", "at"),
    (r" \* is_in_rest", ""),
)
# These change no result by more than a rounding: the other operand is float32 already.
HARMLESS = (
    "tl.store(Out + 8 * ours + column, (levels - zeros) * scales, mask=inside)",
    "x += tl.load(Residual + columns, mask=columns < width, other=0.0)",
    "y *= tl.load(X + width, mask=inside)",
    "u = tl.load(X + pair, mask=inside)",
    "v = tl.load(X + PAIRS + pair, mask=inside)",
    "u, v = tl.load(X + channel, mask=inside).reshape(HEADS, BLOCK, 2).split()",
    'cos = tl.load(Cache, mask=known, other=float("nan"))',
    'sin = tl.load(Cache + PAIRS, mask=known, other=float("nan"))',
    # For a position inside the cache, this reads only sines, into lanes that are never stored.
    "cos = tl.load(Cache).to(tl.float32)",
)


def mutants():
    for name, (files, ops, target) in KERNELS.items():
        source = "\n".join(
            (ROOT / "kernels" / "layerops" / f"{file}.py").read_text() for file in files
        )
        source = re.sub(r"from layerops\.[cg]pu\.norms import .*", "", source)
        for pattern, replacement in MUTATIONS if name != "cpu rotary" else MUTATIONS[9:]:
            for match in re.finditer(pattern, source):
                mutant = source[: match.start()] + match.expand(replacement) + source[match.end() :]
                line = mutant.splitlines()[source.count("\n", 0, match.start())].strip()
                if line not in HARMLESS:
                    yield pytest.param(mutant, ops, target, id=f"{name}: {line}")


@pytest.mark.slow
@pytest.mark.parametrize(("source", "ops", "target"), list(mutants()))
def test_no_mutant_passes(source, ops, target, tmp_path):
    (path := tmp_path / "mutant.py").write_text(source)
    reports = (workbench.check(op, f"{path}:{op}", target=target, echo=False) for op in ops)
    failure = next((report.failure for report in reports if report.failure), None)
    assert failure and failure.first.kind != "raised"
