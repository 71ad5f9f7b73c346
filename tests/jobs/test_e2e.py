import json
import subprocess
import sys

import pytest
import torch

import layerops
import workbench
from conftest import ROOT, causes, corpus
from models import SMOLLM2, inputs_for, tiny
from workbench.cli import main

pytestmark = pytest.mark.e2e
SELECTIONS = {"none": set(), "none +RMSNorm": {"rms_norm"}}
SELECTIONS["all"] = {"rms_norm", "silu_and_mul", "rotary_embedding", "attention", "linear"}
TRUNCATES = corpus("wrong_torch", "rms_norm__truncates_bfloat16")
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NORMS = "none +RMSNorm"


def e2e(model=None, custom_ops=None, **options):
    usual = {"target": "cpu", "enforce_eager": True, "new_tokens": 6, "on_progress": None}
    return workbench.e2e(tiny() if model is None else model, custom_ops, **usual | options)


def ops_that_ran(report):
    return {result.op for result in report.layers if result.error is not None}


def takes_gemmas_weight(x, weight, eps):
    return layerops.gemma_rms_norm(x, weight, eps)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "family",
    ["mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "gpt2", "gptj", "llava", "qwen2_vl"],
)
def test_each_family_passes(family):
    report = e2e(tiny(family), inputs=inputs_for(family))
    report.assert_passed()
    assert all(result.calls for result in report.layers) and report.forward_passes <= 6


@pytest.mark.sweep
@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", ["cpu", "fake:spyre"])
@pytest.mark.parametrize("ops", SELECTIONS)
def test_each_selection_in_each_mode(ops, target, eager):
    report = e2e(None, ops, target=target, enforce_eager=eager)
    report.assert_passed()
    assert ops_that_ran(report) == SELECTIONS[ops]
    assert bool(report.after.tokens_per_second or report.after.is_noisy) == (target == "cpu")
    assert report.time_shares.keys() == (SELECTIONS[ops] if target == "cpu" else set())
    assert report.device_dtype == ("bfloat16" if target == "cpu" else "float16")


@pytest.mark.parametrize("target", ["fake:cuda", pytest.param("cuda", marks=NEEDS_GPU)])
def test_a_model_decodes_on_the_triton_kernels(target):
    report = e2e(tiny(num_hidden_layers=1), target=target)
    report.assert_passed()
    assert {r.op for r in report.layers if "triton" in r.calls} == SELECTIONS["all"]


def test_only_the_chosen_layers_see_the_device():
    def on_gaudi(x, weight, eps):
        import habana_frameworks.torch.core as core

        assert x.device.type == weight.device.type == "hpu"
        core.mark_step()
        return layerops.rms_norm(x, weight, eps)

    report = e2e(None, NORMS, swap={"rms_norm": on_gaudi}, target="fake:hpu")
    report.assert_passed()
    assert len(report.after.tokens) == 6 and "tokens/s" not in str(report)


def test_an_overflow_on_the_way_to_the_device_is_bisected_though_each_call_is_right():
    model = tiny()
    model.model.layers[1].mlp.down_proj.weight.data *= 1e6
    report = e2e(model, NORMS, target="fake:spyre")
    assert not any(result.fault for result in report.layers)
    assert report.status == "failed" and report.at_fault == [("model.norm", "rms_norm")]
    assert report.inputs[0].isinf().any()


def test_a_fault_in_one_layer_of_thirty_is_traced_and_handed_on():
    model = tiny(dtype=torch.float16, num_hidden_layers=30)
    report = e2e(model, swap={"rms_norm@17.input_layernorm": takes_gemmas_weight})
    assert report.status == "failed" and report.output_passed is False
    assert report.at_fault == [("model.layers.17.input_layernorm", "rms_norm")]
    last = [step for step in report.bisection if not step.passed][-1]
    assert last.swapped == "rms_norm in model.layers.17.input_layernorm"
    assert [d.median > 2 * d.noise for d in report.drift[15:19]] == [False, False, True, True]
    assert torch.equal(report.inputs[1], model.model.layers[17].input_layernorm.weight)
    assert report.check().status == "failed"
    assert json.loads(report.to_json())["at_fault"] == [list(report.at_fault[0])]


def only_when_decoding(x, weight, eps):
    out = layerops.rms_norm(x, weight, eps)
    return out * 1.1 if x.shape[1] == 1 else out


def raises(x, weight, eps):
    raise RuntimeError("<b>no</b>")


def writes_its_input(x, weight, eps):
    return x.copy_(layerops.rms_norm(x, weight, eps))


def upcasts(x, weight, eps):
    return layerops.rms_norm(x, weight, eps).float()


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        (only_when_decoding, "normalized error"),
        (raises, "RuntimeError"),
        (writes_its_input, "overwrote its input"),
        (upcasts, "output is float32"),
    ],
)
def test_faults_of_other_kinds(candidate, words):
    report = e2e(None, NORMS, swap={"rms_norm@1": candidate})
    assert report.status == "failed" and words in str(report)
    assert {layer for layer, _ in report.at_fault} == {
        r.layer for r in report.layers if ".1." in r.layer
    }
    assert "<b>no" not in report._repr_html_()


def test_a_crash_is_a_failure_that_names_the_layer():
    def crashes(x, weight, eps):
        import ctypes

        ctypes.string_at(0)

    report = e2e(None, NORMS, swap={"rms_norm@1": crashes}, target="fake:hpu")
    assert report.status == "failed" and "model.layers.1.input_layernorm" in report.failure


@layerops.kernel(supports=lambda x, weight, eps: False)
def declines(x, weight, eps):
    return x


@pytest.mark.parametrize(
    ("model", "ops", "swap", "why"),
    [
        ({}, "none", {"rms_norm": "reference"}, "no selected layer"),
        ({}, "+GemmaRMSNorm", {}, "no selected layer"),
        ({}, None, {"rms_norm": declines}, "every call went to numba"),
        ({"attn_implementation": "eager"}, "+attention", {}, "the model's own"),
    ],
)
def test_a_requested_swap_that_never_ran_fails(model, ops, swap, why):
    report = e2e(tiny(**model), ops, swap=swap)
    assert report.status == "failed" and why in "".join(report.never_ran.values())


def test_padding_is_left_out_of_the_comparison():
    inputs = inputs_for(batch=2)
    inputs["attention_mask"][0, :9] = 0
    report = e2e(inputs=inputs)
    assert report.passed and report.positions == 71


def test_the_command(tmp_path, capsys):
    tiny().save_pretrained(tmp_path)
    command = ["e2e", str(tmp_path), "--enforce-eager", "--target", "cpu", "--new-tokens", "5"]
    assert main([*command, "--custom-ops", "all", "-Linear", "-attention@0", "--json"]) == 0
    printed = capsys.readouterr()
    assert {layer["op"] for layer in json.loads(printed.out)["layers"]} == SELECTIONS["all"] - {
        "linear"
    }
    assert "[9/10]" in printed.err
    page = tmp_path / "report.html"
    assert main([*command, "--swap", f"rms_norm={__file__}:upcasts", "--html", str(page)]) == 1
    assert "output is float32" in page.read_text()
    assert main([*command, "--custom-ops", "+RMSNrom"]) == 2
    assert "did you mean 'RMSNorm'" in capsys.readouterr().err


def test_models_that_cannot_be_compared(tmp_path):
    assert "cannot load the model" in e2e(tmp_path).reason

    config = tiny().config
    config.hidden_size, config.intermediate_size, config.num_hidden_layers = 2**15, 2**17, 60
    config.save_pretrained(tmp_path / "huge")
    assert "too large" in e2e(tmp_path / "huge").reason

    own = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(own))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "trust_remote_code" in e2e(tmp_path).reason and not (tmp_path / "ran").exists()


GATED = """
import http.server, os, threading, workbench

class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()
    do_HEAD = do_GET

hub = http.server.HTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=hub.serve_forever, daemon=True).start()
os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
os.environ["HF_HUB_ETAG_TIMEOUT"] = "10"  # Whatever the machine has set.
for name in ("some/gated", "some/missing"):
    print(workbench.e2e(name, target="cpu").reason)
"""


@pytest.mark.slow
def test_a_gated_or_missing_model_gets_a_clear_message():
    out = subprocess.run([sys.executable, "-c", GATED], capture_output=True, text=True).stdout
    assert "some/gated is gated" in out and "cannot load the model some/missing" in out


@pytest.mark.slow
@pytest.mark.model
def test_smollm2_passes_with_all_ops_on():
    report = e2e(SMOLLM2)
    report.assert_passed()
    assert ops_that_ran(report) == SELECTIONS["all"] and len(report.drift) == 30


@pytest.mark.model
def test_truncation_fails_on_smollm2_though_the_output_cannot_show_it():
    report = e2e(SMOLLM2, NORMS, swap={"rms_norm": TRUNCATES}, new_tokens=0)
    assert report.status == "failed" and "are biased toward zero" in str(report)
    assert "bias toward zero" in causes(report.check())


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize("name", ["rounds_before_weight", "rounds_once", "divides_by_sqrt"])
def test_correct_norms_pass_on_smollm2(name):
    e2e(
        SMOLLM2, NORMS, swap={"rms_norm": corpus("right_torch", f"rms_norm__{name}")}
    ).assert_passed()


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("openai-community/gpt2", {}),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", {"image": ROOT / "docs" / "lab.png"}),
        (SMOLLM2, {"target": "fake:hpu"}),
    ],
)
def test_other_real_models_pass(name, options):
    e2e(name, **options).assert_passed()
