"""The plugin in a real vLLM CPU engine. `make test-vllm` makes its environment."""

import contextlib
import json
import os
import statistics
import time
from functools import cache

import psutil
import pytest

from conftest import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.vllm, pytest.mark.model]
MOST_BYTES, MOST_SECONDS = 8 * 2**30, 900
SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
NORMS = {"rms_norm numba", "fused_add_rms_norm numba"}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    python = os.environ.get("VLLM_PYTHON", ROOT / ".venv" / "vllm" / "bin" / "python")
    settings = SETTINGS | {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}

    @cache
    def run(asked, mode, custom_ops):
        folder = tmp_path_factory.mktemp("vllm")
        out, environment = folder / "result.json", os.environ | settings | {"LAYEROPS_VLLM": asked}
        command = [
            python,
            "-P",
            ROOT / "tests" / "layerops" / "vllm_engine.py",
            out,
            mode,
            *custom_ops.split(),
        ]
        process, deadline = (
            psutil.Popen(command, env=environment, cwd=folder),
            time.time() + MOST_SECONDS,
        )
        try:
            while process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    family = [process, *process.children(recursive=True)]
                    assert sum(each.memory_info().rss for each in family) < MOST_BYTES
                assert time.time() < deadline
                time.sleep(0.5)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in (*process.children(recursive=True), process):
                    each.kill()
        return json.loads(out.read_text())

    return run


def gap(one, other):
    return statistics.fmean(
        abs(a - b) for a, b in zip(one["logprobs"], other["logprobs"], strict=True)
    )


def test_the_plugin_does_nothing_unless_it_is_asked_for(engine):
    assert engine("0", "eager", "all")["calls"] == {}


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize(
    ("custom_ops", "ran"),
    [
        ("none +RMSNorm", NORMS),
        ("", NORMS | {"silu_and_mul numba", "rotary_embedding numba"}),
    ],
)
def test_our_kernels_run_as_selected_and_agree_with_stock_vllm(engine, mode, custom_ops, ran):
    ours, stock = engine("1", mode, custom_ops), engine("0", "eager", "all")
    assert ours["calls"].keys() == ran
    assert ours["calls"]["fused_add_rms_norm numba"] == 4 * 60
    # Stock vLLM's own kernels and its plain PyTorch differ by rounding alone.
    noise = gap(engine("0", "eager", "none"), stock)
    print(f"{mode} {custom_ops}: {gap(ours, stock):.3f}, beside a noise of {noise:.3f}")
    assert gap(ours, stock) <= 3 * noise


def test_an_op_is_switched_by_vllms_own_name_too(engine):
    calls = engine("1", "eager", "all -rms_norm -RotaryEmbedding")["calls"]
    assert calls.keys() == {"silu_and_mul numba"}
