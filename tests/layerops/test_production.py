"""Every tuned op, in the situations that a server puts it in."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import layerops
import workbench
from conftest import ROOT
from layerops.dispatch.registry import OPS
from workbench.cases.problem import OpProblem

TUNED = [name for name, op in OPS.items() if "numba" in op.names]
PRODUCTS = ("linear", "awq_dequantize", "awq_gemm", "attention")  # All their floats have one dtype.


def arguments(op, **changes):
    problem = OpProblem(OPS[op])
    return problem.arguments(problem.build(problem.usual.changed(**changes)).values)[0]


def batch(op, size, **changes):
    return arguments(op, **dict.fromkeys(OpProblem(OPS[op]).batch_dims, size), **changes)


def python(script, **environment):
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, check=True, timeout=300
    )


def test_no_op_has_a_gap():
    on_cpu = workbench.coverage(only=["reference", "numba"], targets="cpu")
    on_gpu = workbench.coverage(only="triton", targets="fake:cuda", cases="bf16")
    on_cpu.assert_passed()
    on_gpu.assert_passed()
    assert (len(on_cpu.results), len(on_gpu.results)) == (2 * len(OPS), len(OPS))


@pytest.mark.slow
def test_no_op_has_a_gap_in_any_case_on_a_fake_gpu():
    workbench.coverage(only="triton", targets="fake:cuda").assert_passed()


@pytest.mark.slow
def test_no_op_has_a_gap_when_compiled_or_on_rocm():
    workbench.coverage(only=["compiled", "triton"], targets=["cpu", "fake:rocm"]).assert_passed()


def test_coverage_of_cases_in_one_dtype_asks_for_no_other():
    workbench.coverage("rms_norm", only="numba", targets="cpu", cases="bf16").assert_passed()


def test_an_op_tuned_for_one_device_is_a_gap(monkeypatch):
    monkeypatch.setattr(
        "workbench.api.coverage.implementations", lambda _: {"gelu_new": ("numba",)}
    )
    report = workbench.coverage(only="triton")
    assert report.status == "failed" and "no triton one" in str(report)


@pytest.mark.parametrize("target", ["fake:cuda", "fake:rocm"])
@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[pytest.mark.slow] * (op in PRODUCTS)) for op in TUNED]
)
def test_nothing_spills_at_the_usual_sizes(op, target):
    sizes = [
        str(workbench.Case().changed(**each)).partition(" ")[2] for each in OPS[op].spec.timed[:4]
    ]
    report = workbench.check(op, "triton", target=target, cases=sizes, dtypes="bf16")
    report.assert_passed()
    assert {kernel.spilled_bytes for kernel in report.observations.kernels} == {0}


@pytest.mark.parametrize("op", OPS)
def test_it_traces_exports_and_passes_opcheck(op):
    args, public = arguments(op), getattr(layerops, op)
    with_gradients = [
        a.clone().requires_grad_(a.is_floating_point()) if torch.is_tensor(a) else a for a in args
    ]
    torch.library.opcheck(getattr(torch.ops.layerops, op).default, tuple(with_gradients))
    traced = torch.compile(public, fullgraph=True, backend="aot_eager")
    with layerops.record() as calls:
        assert_close(traced(*args), public(*args))
    assert calls == {(op, "aten" if op == "attention" else "numba"): 2}  # It has 19 queries.
    workbench.check(op, target="cpu", cases="float32 mode=exported").assert_passed()


@pytest.mark.parametrize("op", TUNED)
def test_threads_modes_and_an_fp32_weight(op):
    public, reference = getattr(layerops, op), OPS[op].spec.reference
    few = {"queries": 2} if op == "attention" else {}
    inputs = [batch(op, size, **few) for size in (1, 7, 16, 300, 301)] * 6
    with ThreadPoolExecutor(8) as pool:
        for args, result in zip(inputs, pool.map(lambda args: public(*args), inputs)):
            assert_close(result, reference(*args))

    half, count = batch(op, 5, dtype="bfloat16", **few), OPS[op].spec.batched
    expected = public(*half)
    for mode in (torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert_close(public(*half), expected, rtol=0, atol=0)
    with torch.autocast("cpu"):
        assert {out.dtype for out in tree_leaves(public(*batch(op, 40)))} == {torch.float32}
    if op not in PRODUCTS:
        widened = [arg.float() if torch.is_tensor(arg) else arg for arg in half[count:]]
        assert_close(public(*half[:count], *widened), expected)


@pytest.mark.parametrize("op", TUNED)
def test_gradients(op):
    workbench.check(
        op, "numba", target="cpu", backward=True, cases=["", "layout=sliced"]
    ).assert_passed()


@pytest.mark.parametrize("op", TUNED)
def test_the_shortest_path_takes_nothing_that_is_invalid(op):
    changes = {"attention": {"queries": 2}, "linear": {"bias": True}}.get(op, {})
    args, public = arguments(op, **changes), getattr(layerops, op)
    public(*args)
    for at, arg in enumerate(args):
        if not torch.is_tensor(arg):
            continue
        for spoilt in (
            arg[..., :-1],
            arg[:-1],
            arg[None],
            arg.to(torch.int32),
            arg.half(),
            arg.to("meta"),
        ):
            changed = (*args[:at], spoilt, *args[at + 1 :])
            try:
                OPS[op].spec.validate(*changed)
                OPS[op].spec.reference(*changed)
            except (ValueError, TypeError, IndexError):
                with pytest.raises((ValueError, TypeError, IndexError)):
                    public(*changed)
            else:
                assert_close(
                    public(*changed), OPS[op].spec.reference(*changed), rtol=4e-3, atol=4e-3
                )


def test_a_bias_that_needs_a_gradient_gets_one():
    x, weight, bias = arguments("linear", bias=True)
    layerops.linear(x, weight, bias)
    layerops.linear(x, weight, bias.requires_grad_()).sum().backward()
    assert bias.grad.eq(len(x)).all()


@pytest.mark.parametrize("position", [-1, 300])
def test_a_position_outside_the_cache_raises(position):
    positions, *rest = arguments("rotary_embedding")
    positions[-1] = position
    with pytest.raises(IndexError, match="outside"):
        layerops.rotary_embedding(positions, *rest)


def test_import_changes_no_setting_and_a_fork_works():
    python("""
import os, torch
def settings():
    return (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
            torch.get_float32_matmul_precision(), torch.get_rng_state().tolist(),
            torch._dynamo.config.get_config_copy())
before = settings()
import layerops
x = torch.ones(512, 1024)
expected = layerops.gelu_new(x).numpy()
assert settings() == before
if not os.fork():
    os._exit(int((layerops.gelu_new(x).numpy() != expected).any()))
assert os.wait()[1] == 0
""")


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
    python(script, PYTHONPATH=str(tmp_path), **unwritable, **cpu)


def test_numba_kernels_come_from_the_disk_cache():
    script = "import torch, layerops; layerops.silu_and_mul(torch.ones(2, 8))"
    python(script)
    python(f"import numba.core.compiler as c; c.compile_extra = None; {script}")


def test_layers_share_one_compilation_and_no_batch_size_adds_another():
    layers = [
        layerops.nn.RMSNorm(64, eps=1e-6 * (1 + n % 20), dtype=torch.float16) for n in range(1000)
    ]
    with layerops.use(rms_norm="compiled"), torch.no_grad():
        before = layerops.compilations()["rms_norm"]
        layerops.warm_up(layers[0], torch.ones(64, 64).half())
        assert layerops.compilations()["rms_norm"] == before + 2  # One row, and any more.
        for n, layer in enumerate(layers):
            with torch.inference_mode(n % 2 == 0), torch.autocast("cpu", enabled=n % 3 == 0):
                x = (1e-3 * torch.randn(n % 70 + 1, n % 5, 2, 64)).half()[:, :, n % 2]
                assert_close(
                    layer(x),
                    OPS["rms_norm"].spec.reference(x, layer.weight, layer.eps),
                    atol=0.01,
                    rtol=0.01,
                )
    assert layerops.compilations()["rms_norm"] == before + 2


def test_past_dynamos_limit_it_still_compiles():
    x, before = torch.randn(4, 8).double(), layerops.compilations()["quick_gelu"]
    with layerops.use(quick_gelu="compiled"), torch._dynamo.config.patch(recompile_limit=1):
        layerops.quick_gelu(x)
        torch.set_default_dtype(torch.float64)  # Dynamo guards on this.
        try:
            assert_close(layerops.quick_gelu(x), x * torch.sigmoid(1.702 * x))
        finally:
            torch.set_default_dtype(torch.float32)
    assert layerops.compilations()["quick_gelu"] == before + 2


def test_each_module_runs_its_op():
    nn, x = layerops.nn, torch.randn(2, 3, 16)
    with layerops.record() as calls, torch.no_grad():
        for layer in (
            nn.RMSNorm(16),
            nn.GemmaRMSNorm(16),
            nn.LayerNorm(16),
            nn.SiluAndMul(),
            nn.GeluAndMul(),
            nn.GeluAndMul("tanh"),
            nn.NewGELU(),
            nn.FastGELU(),
            nn.QuickGELU(),
        ):
            layer(x)
        assert torch.equal(nn.RMSNorm(16)(x, x)[1], 2 * x)
        query, key = nn.RotaryEmbedding(8, 4)(
            torch.arange(3).expand(2, 3), x, x.unflatten(2, (2, 8))
        )
    assert calls == dict.fromkeys(((op, "numba") for op in TUNED if op not in PRODUCTS), 1)
    assert torch.equal(query, key.flatten(2)) and torch.equal(query[:, 0], x[:, 0])
    assert_close(
        query[0, 1, 0], x[0, 1, 0] * torch.tensor(1.0).cos() - x[0, 1, 2] * torch.tensor(1.0).sin()
    )
    assert len(tree_leaves(nn.RotaryEmbedding(8).state_dict())) == 0


@pytest.mark.parametrize("position", [-1, 300])
def test_on_a_gpu_a_position_outside_the_cache_reads_nothing(position):
    def strays(positions, *rest):
        positions = positions.clone()
        positions[0] = position
        return layerops.rotary_embedding(positions, *rest)

    report = workbench.check("rotary_embedding", strays, target="fake:cuda", cases="float32")
    assert report.failure.first.kind == "not_finite"
