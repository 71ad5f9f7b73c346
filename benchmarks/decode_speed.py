"""Greedy decoding after `layerops.patch`, beside transformers in eager and compiled mode.

python benchmarks/decode_speed.py [MODEL] [--no-compile]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

import layerops

PROMPT = "The history of the printing press begins in the"
NEW_TOKENS, ROUNDS = 64, 5


def medians(calls: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """Seconds, from interleaved rounds after one to warm up."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            with torch.no_grad():
                call()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def show(title: str, tokens: int, seconds: dict[str, float]) -> None:
    ratio = min(each for name, each in seconds.items() if name != "patched") / seconds["patched"]
    rates = ", ".join(f"{name} {tokens / each:.1f}" for name, each in seconds.items())
    print(f"{title}, tokens a second: {rates}; {ratio:.2f}x the fastest peer", flush=True)


def decoding(model: Any, tokens: torch.Tensor, count: int, **options: Any) -> Callable[[], object]:
    options |= {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    return partial(model.generate, tokens, attention_mask=torch.ones_like(tokens), **options)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--no-batches", action="store_true")
    options = parser.parse_args()
    load = partial(
        AutoModelForCausalLM.from_pretrained, options.model, dtype=torch.bfloat16, use_kernels=False
    )
    models = {"eager": load(), "patched": load()}
    prompt = AutoTokenizer.from_pretrained(options.model)(PROMPT, return_tensors="pt").input_ids

    decoding(models["patched"], prompt, 8)()
    before = psutil.Process().memory_info().rss
    layerops.patch(models["patched"])
    decoding(models["patched"], prompt, 8)()
    added = psutil.Process().memory_info().rss - before
    size = sum(weight.nbytes for weight in models["patched"].parameters())
    print(f"Patching and loading the kernels adds {added / 1e6:.0f} MB, to {size / 1e6:.0f} MB")

    calls = {name: decoding(model, prompt, NEW_TOKENS) for name, model in models.items()}
    if not options.no_compile:
        config = CompileConfig(fullgraph=True, mode="default")
        config._compile_all_devices = True  # transformers compiles only on accelerators by itself.
        static = {"cache_implementation": "static", "compile_config": config}
        calls["torch.compile"] = decoding(load(), prompt, NEW_TOKENS, **static)
    show("Decode", NEW_TOKENS, medians(calls))
    if options.no_batches:
        return
    for batch in (8, 32):
        calls = {n: decoding(m, prompt[:, :2].repeat(batch, 1), 8) for n, m in models.items()}
        show(f"Batch of {batch}", 8 * batch, medians(calls, 1))
    text = prompt.repeat(1, 32)
    calls = {name: partial(model, text, logits_to_keep=1) for name, model in models.items()}
    show(f"Prefill of {text.numel()}", text.numel(), medians(calls, 1))


if __name__ == "__main__":
    main()
