"""Runs one vLLM engine, in vLLM's environment: python vllm_engine.py OUT MODE [CUSTOM_OP ...]"""

import json
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams

PROMPT = "The history of the printing press begins in the 15th century, when a goldsmith in Mainz"


def main(out, mode, *custom_ops):
    engine = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        dtype="bfloat16",
        max_model_len=256,
        enforce_eager=mode == "eager",
        distributed_executor_backend="uni",
        enable_prefix_caching=False,
        compilation_config={"custom_ops": list(custom_ops)},
    )
    ours = sys.modules.get("layerops.integrations.vllm_layers")
    before = ours and ours.calls()
    [found] = engine.generate(
        PROMPT, SamplingParams(temperature=0, max_tokens=4, prompt_logprobs=0)
    )
    calls = ours.calls() - before if ours else {}
    start = time.perf_counter()
    engine.generate(PROMPT, SamplingParams(temperature=0, max_tokens=64, ignore_eos=True))
    result = {
        "tokens_per_second": 64 / (time.perf_counter() - start),
        "logprobs": [next(iter(each.values())).logprob for each in found.prompt_logprobs[1:]],
        "calls": {f"{op} {name}": count for (op, name), count in calls.items()},
    }
    Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
