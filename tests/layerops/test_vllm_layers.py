"""The plugin on vLLM's own config, layers and compile cache, with no engine."""

import hashlib
import itertools
import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from conftest import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.vllm]
NORMS = {"rms_norm", "fused_add_rms_norm"}
ALL = NORMS | {"silu_and_mul", "rotary_embedding"}
# Read from the patterns in vllm/compilation/passes/fusion.
LOOKS_FOR = {
    "fuse_norm_quant": {"norm", "gemma"},
    "fuse_act_quant": {"silu"},
    "fuse_attn_quant": set(),
    "fuse_allreduce_rms": {"norm", "gemma"},
    "fuse_act_padding": {"norm", "gemma"},
    "fuse_mla_dual_rms_norm": {"norm", "gemma"},
    "fuse_rope_kvcache": {"rotary"},
    "fuse_rope_kvcache_cat_mla": {"rotary"},
    "fuse_qk_norm_rope_kvcache": {"norm", "gemma", "rotary"},
    "enable_qk_norm_rope_fusion": {"norm", "gemma", "rotary"},
}
LAYERS = {"norm", "gemma", "silu", "gelu", "rotary"}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("toys"), itertools.count()
    python = os.environ.get("VLLM_PYTHON", ROOT / ".venv" / "vllm" / "bin" / "python")
    settings = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_CACHE_ROOT": str(folder),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    read, write = os.pipe()
    server = subprocess.Popen(
        [python, "-P", ROOT / "tests" / "layerops" / "vllm_toys.py", str(write)],
        env=os.environ | settings,
        cwd=folder,
        stdin=subprocess.PIPE,
        pass_fds=[write],
        text=True,
    )
    os.close(write)

    def run(function, custom_ops="", *, plugin=True, env=None, path=(), cache_dir="", **settings):
        out = folder / f"{next(numbers)}.json"
        compilation = {"custom_ops": custom_ops.split(), "cache_dir": str(cache_dir)}
        job = {
            "out": str(out),
            "function": function,
            "environment": {"LAYEROPS_VLLM": str(int(plugin))} | (env or {}),
            "path": list(map(str, path)),
            "settings": settings | {"compilation": compilation},
        }
        print(json.dumps(job), file=server.stdin, flush=True)
        assert done.readline() == "0\n"
        found = SimpleNamespace(**json.loads(out.read_text()))
        found.ops = {call.split()[0] for call in found.calls}
        said = {line.split()[2].strip(",") for line in found.log if "layerops runs" in line}
        assert said == found.ops
        return found

    with server, open(read) as done:
        yield run


def close_to(values):
    return pytest.approx(values, rel=1e-4, abs=1e-4)


@pytest.fixture(scope="module")
def stock(toy):
    return toy("block", plugin=False).result["values"]


@pytest.mark.parametrize(
    ("custom_ops", "ran"),
    [
        ("", ALL),
        ("+quant_fp8", ALL),
        ("+RMSNorm", ALL),
        ("-rms_norm", ALL - NORMS),
        ("-SiluAndMul -Llama3RotaryEmbedding", NORMS),
        ("-layerops", set()),
        ("none", set()),
        ("none +RMSNorm", NORMS),
        ("none +rms_norm", NORMS),
        ("none +layerops -RotaryEmbedding", ALL - {"rotary_embedding"}),
        ("all", ALL),
        ("all -layerops +silu_and_mul", {"silu_and_mul"}),
        ("+rotary_embedding -RotaryEmbedding", ALL - {"rotary_embedding"}),
    ],
)
def test_asking_for_the_plugin_turns_on_all_that_the_user_did_not_turn_off(
    toy, stock, custom_ops, ran
):
    found = toy("block", custom_ops)
    assert found.ops == ran and found.result["values"] == close_to(stock)
    assert any("leaves RMSNorm to vLLM" in line for line in found.log) == ("rms_norm" not in ran)
    assert [line for line in found.log if "no effect" in line and "quant_fp8" not in line] == []


def test_a_provider_that_the_user_chose_keeps_the_norms(toy):
    assert toy("block", providers=["native"]).ops == ALL - NORMS
    assert toy("block", providers=["layerops"]).ops == ALL


def test_batch_invariance_keeps_vllms_kernels(toy):
    found = toy("block", env={"VLLM_BATCH_INVARIANT": "1"})
    assert found.ops == set() and any("BATCH_INVARIANT is set" in line for line in found.log)


def test_a_cached_graph_serves_only_the_run_that_it_was_made_for(toy, stock, tmp_path):
    runs = [
        ("none +RMSNorm", False, set(), False),
        ("none +RMSNorm", True, NORMS, False),
        ("none +RMSNorm", False, set(), True),
        ("none +RMSNorm", True, NORMS, True),
        ("", True, ALL, False),
        ("none", True, set(), False),
    ]
    for custom_ops, plugin, ran, was_cached in runs:
        env = {"VLLM_CACHE_ROOT": str(tmp_path)}
        found = toy(
            "block",
            custom_ops,
            plugin=plugin,
            compiled=True,
            env=env,
            gpu_passes=["fuse_allreduce_rms"],
        )
        assert (found.ops, found.result["was_cached"]) == (ran, was_cached)
        assert found.result["values"] == close_to(stock)


def test_a_cache_dir_that_a_stock_run_filled_does_not_turn_the_plugin_off(toy, tmp_path):
    for plugin, ran in ((False, set()), (True, ALL), (False, set())):
        found = toy(
            "block",
            plugin=plugin,
            compiled=True,
            cache_dir=tmp_path,
            gpu_passes=[],
            env={"VLLM_USE_AOT_COMPILE": "0"},
        )
        assert found.ops == ran


def test_an_edit_to_layerops_changes_the_key_and_a_promoted_kernel_runs_in_the_old_graph(
    toy, tmp_path
):
    ours = shutil.copytree(ROOT / "kernels" / "layerops", tmp_path / "layerops")

    def run(compiled):
        env = {"VLLM_CACHE_ROOT": str(tmp_path)}
        return toy(
            "block", "none +SiluAndMul", compiled=compiled, path=[tmp_path], env=env, gpu_passes=[]
        )

    first = run(True)
    assert first.calls == {"silu_and_mul numba": 1} and first.result["ray_copies_it"]
    source = (
        "from layerops.ops.activations.spec import silu_and_mul\n"
        "def mine(x):\n"
        "    return silu_and_mul(x)\n"
    )
    (ours / "promoted" / "silu_and_mul__mine.py").write_text(source)
    manifest = {
        "format": 1,
        "op": "silu_and_mul",
        "kernel": "silu_and_mul__mine:mine",
        "digest": hashlib.sha256(source.encode()).hexdigest(),
        "device": "cpu",
        "dtypes": [["float32"]],
        "checked_on": "cpu",
    }
    (ours / "promoted" / "silu_and_mul.cpu.kernel.json").write_text(json.dumps(manifest))
    second = run(True)
    assert second.calls == {"silu_and_mul mine": 1} and second.result["was_cached"]

    before = run(False).result["key"]
    with (ours / "ops" / "activations" / "spec.py").open("a") as spec:
        spec.write("EDITED = True\n")
    assert run(False).result["key"] != before


@pytest.mark.parametrize(("compiled", "is_neox"), [(False, True), (False, False), (True, True)])
def test_rotary_overwrites_its_inputs_as_vllms_kernel_does(toy, compiled, is_neox):
    ours = toy("rotary_in_place", "all", compiled=compiled, is_neox=is_neox)
    overwritten, expected = ours.result
    assert overwritten == close_to(expected)
    assert ours.calls == {"rotary_embedding numba": 2}


def test_the_fused_add_norm_does_to_its_inputs_what_vllms_does(toy):
    stock, ours = (toy("norm_inputs_and_results", "all", plugin=on) for on in (False, True))
    assert ours.result == close_to(stock.result)
    assert ours.calls == {"fused_add_rms_norm numba": 2}


def test_the_all_reduce_fusion_takes_its_norm_and_we_run_the_others(toy, stock):
    found = toy("block", "none +RMSNorm", compiled=True, gpu_passes=["fuse_allreduce_rms"])
    assert found.result["fused_calls"] == 1 and found.result["values"] == close_to(stock)
    assert found.calls == {"rms_norm numba": 1, "fused_add_rms_norm numba": 1}


def test_we_know_each_of_vllms_fusion_passes(toy):
    assert set(toy("fusion_flags").result) == set(LOOKS_FOR)


@pytest.mark.parametrize("custom_ops", ["", "all"])
def test_each_fusion_pass_finds_the_graph_of_stock_vllm(toy, custom_ops):
    stock = toy("graphs", custom_ops, plugin=False, gpu_passes=list(LOOKS_FOR)).result
    for fusion, layers in (LOOKS_FOR | {"fuse_something_new": LAYERS}).items():
        graphs = toy("graphs", custom_ops, gpu_passes=[fusion]).result
        assert {layer for layer in LAYERS if graphs[layer] == stock[layer]} == layers, fusion
        assert all("layerops" in str(graphs[layer]) for layer in LAYERS - layers)


@pytest.mark.parametrize(
    ("model", "left"), [("plain", set()), ("quantized", {"silu"}), ("mla", {"rotary"})]
)
def test_a_fusion_that_cannot_match_the_model_takes_no_layer(toy, model, left):
    found = toy("graphs", gpu_passes=["fuse_act_quant", "fuse_rope_kvcache_cat_mla"], model=model)
    assert {layer for layer in LAYERS if "layerops" not in str(found.result[layer])} == left
    assert sum("would not fuse ours" in line for line in found.log) == len(left)
