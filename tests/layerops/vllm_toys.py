"""Toy models of vLLM's own layers, built as its worker builds one. It runs in vLLM's environment.

Each line of input is a job, which runs in a fresh fork with no plugin loaded yet.
"""

import json
import logging
import multiprocessing
import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from vllm import envs, ir
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes import pass_manager
from vllm.compilation.passes.vllm_inductor_pass import (
    VllmFusionPatternMatcherPass,
    VllmPatternReplacement,
)
from vllm.config import (
    CompilationConfig,
    CompilationMode,
    KernelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation, layernorm, rotary_embedding
from vllm.plugins import load_general_plugins

WIDTH, HEAD, TOKENS, EPS = 64, 16, 5, 1e-5
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
fused_calls = []


@torch.library.custom_op("toy::all_reduce", mutates_args=())
def all_reduce(x: Tensor) -> Tensor:
    return 2 * x


@torch.library.custom_op("toy::all_reduce_norm", mutates_args=())
def all_reduce_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    fused_calls.append(1)
    return ir.ops.fused_add_rms_norm.impls["native"].impl_fn(2 * x, residual, weight, EPS)


all_reduce.register_fake(torch.empty_like)
all_reduce_norm.register_fake(lambda x, *_: (torch.empty_like(x), torch.empty_like(x)))


class AllReduceNorm(VllmPatternReplacement):
    """It looks for the norm that vLLM's own pass does, which needs two GPUs and FlashInfer."""

    @property
    def pattern(self):
        return lambda x, residual, weight: ir.ops.fused_add_rms_norm(
            all_reduce(x), residual, weight, EPS
        )

    @property
    def replacement(self):
        return lambda x, residual, weight: all_reduce_norm(x, residual, weight)

    def get_inputs(self):
        return [self.empty(5, 16), self.empty(5, 16), self.empty(16)]


class AllReduceFusionPass(VllmFusionPatternMatcherPass):
    def __init__(self, config):
        super().__init__(config, "toy_all_reduce")
        self.register(AllReduceNorm())


pass_manager.AllReduceFusionPass = AllReduceFusionPass


@support_torch_compile(dynamic_arg_dims={"positions": 0, "x": 0})
class Block(nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.norms = nn.ModuleList(layernorm.RMSNorm(WIDTH, EPS) for _ in range(3))
        self.rotary = rotary_embedding.get_rope(HEAD, 64, rope_parameters=LLAMA3)
        self.activation = activation.SiluAndMul(compile_native=False)
        for norm in self.norms:
            nn.init.normal_(norm.weight, 1, 0.3)

    def forward(self, positions: Tensor, x: Tensor):
        h = self.norms[0](x)
        h = torch.cat(self.rotary(positions, *h.split(WIDTH // 2, -1)), -1)
        h, residual = self.norms[1](all_reduce(h), x + 1)
        h, residual = self.norms[2](self.activation(h.repeat(1, 2)), residual)
        return h + residual


def configured(compilation=None, providers=(), gpu_passes=None, model=None):
    load_general_plugins()
    config = VllmConfig(
        compilation_config=CompilationConfig(**(compilation or {})),
        kernel_config=KernelConfig(ir_op_priority={"rms_norm": list(providers)}),
    )
    config = pickle.loads(pickle.dumps(config))
    config.__post_init__()  # As the engine's process does.
    # Compile as on a GPU. The CPU platform runs none of vLLM's passes, and never reloads a graph.
    if gpu_passes is not None:
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.ir_enable_torch_wrap = True
        config.compilation_config.splitting_ops = []
        config.compilation_config.compile_sizes = []
        vars(config.compilation_config.pass_config).update(
            dict.fromkeys(fusion_flags(config), False) | dict.fromkeys(gpu_passes, True)
        )
    if model:
        config.model_config = SimpleNamespace(use_mla=model == "mla", model=model)
        config.quant_config = object() if model == "quantized" else None
    config.kernel_config.ir_op_priority.set_default()
    ir.set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
    return config


def fusion_flags(config=None, **settings):
    flags = vars((config or configured(**settings)).compilation_config.pass_config)
    return [name for name in flags if name.startswith(("fuse_", "enable_"))]


def inputs():
    return torch.arange(3, 3 + TOKENS), torch.randn(TOKENS, WIDTH)


def block(compiled=False, **settings):
    config = configured(**settings)
    with set_current_vllm_config(config, check_compile=True):
        model = Block(vllm_config=config)
    with set_forward_context(None, config):
        result = (model if compiled else model.forward)(*inputs())
    return {
        "values": result.flatten().tolist(),
        "was_cached": compilation_counter.num_aot_artifacts_loaded > 0,
        "fused_calls": len(fused_calls),
        "key": str(aot_compile_hash_factors(config)),
        "cache_dir": config.compilation_config.cache_dir,
        "ray_copies_it": "LAYEROPS_VLLM" in envs.environment_variables,
    }


def graphs(**settings):
    """What vLLM's passes would be given for each layer."""
    positions, x = inputs()
    with set_current_vllm_config(configured(**settings)):
        cases = {
            "norm": (layernorm.RMSNorm(WIDTH), x, x + 1),
            "gemma": (layernorm.GemmaRMSNorm(WIDTH), x, x + 1),
            "silu": (activation.SiluAndMul(compile_native=False), x),
            "gelu": (activation.GeluAndMul(), x),
            "rotary": (rotary_embedding.get_rope(HEAD, 64), positions, x.clone(), x.clone()),
        }
    found = {}
    for name, (layer, *args) in cases.items():

        def record(graph, _, name=name):
            found[name] = [str(n.target) for n in graph.graph.nodes if n.op == "call_function"]
            return graph

        torch._dynamo.reset()
        torch.compile(layer, backend=record, fullgraph=True)(*args)
    return found


def rotary_in_place(compiled, is_neox, **settings):
    """As DeepSeek's indexer calls it, on slices and for no result, and as Gemma 3n, with no key."""
    with set_current_vllm_config(configured(**settings)):
        layer = rotary_embedding.get_rope(HEAD, 64, is_neox)
        assert layer.enabled()

    def call(positions, q, k, alone):
        layer(positions, q[..., :HEAD], k[..., :HEAD].unsqueeze(1))
        assert layer(positions, alone, None)[1] is None

    (positions, alone), q, k = inputs(), torch.randn(TOKENS, 3, 40), torch.randn(TOKENS, 40)
    turned_q, turned_k = layer.forward_native(positions, q[..., :HEAD], k[:, :HEAD])
    expected = (
        torch.cat((turned_q, q[..., HEAD:]), -1),
        torch.cat((turned_k, k[:, HEAD:]), -1),
        layer.forward_native(positions, alone)[0],
    )
    (torch.compile(call, fullgraph=True) if compiled else call)(positions, q, k, alone)
    return [torch.cat([x.flatten() for x in each]).tolist() for each in ((q, k, alone), expected)]


def norm_inputs_and_results(**settings):
    with set_current_vllm_config(configured(**settings)):
        layers = [
            layernorm.RMSNorm(WIDTH),
            layernorm.GemmaRMSNorm(WIDTH),
            layernorm.RMSNorm(WIDTH, has_weight=False),
            layernorm.RMSNorm(WIDTH, var_hidden_size=HEAD),
        ]
    tensors = []
    for layer in layers:
        nn.init.normal_(layer.weight)
        x, residual = torch.randn(2, TOKENS, WIDTH)
        tensors += [x, residual, *layer(x, residual)]
    return torch.stack(tensors).flatten().tolist()


def run(out, function, environment, path, settings):
    os.environ.update(environment)
    sys.path[:0] = path
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm").addHandler(handler)
    logging.getLogger("vllm").setLevel(logging.INFO)
    torch.manual_seed(0)
    with torch.no_grad():
        result = globals()[function](**settings)
    ours = sys.modules.get("layerops.integrations.vllm_layers")
    calls = {f"{op} {name}": n for (op, name), n in (ours.calls() if ours else {}).items()}
    Path(out).write_text(json.dumps({"result": result, "calls": calls, "log": lines}))


if __name__ == "__main__":
    with open(int(sys.argv[1]), "w", buffering=1) as done:
        for line in sys.stdin:
            job = multiprocessing.get_context("fork").Process(target=run, kwargs=json.loads(line))
            job.start()
            job.join()
            print(job.exitcode, file=done)
