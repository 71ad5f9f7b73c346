"""Writes the sample of real activations that checks use: `make sample`."""

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from workbench.cases.values import SAMPLE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A kernel is right when it gives the same answer as the layer it replaces, on every input."
TOKENS = [0, 1, 9, -1]  # The first token's activations are far larger than the rest.


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, use_kernels=False)
    rows: list[torch.Tensor] = []
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.register_forward_pre_hook(lambda _, args: rows.append(args[0][0, TOKENS]))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    credit = f"Inputs of the norms of {MODEL}, by Hugging Face, Apache License 2.0"
    save_file({"norm_inputs": torch.cat(rows)}, SAMPLE, metadata={"credit": credit})


if __name__ == "__main__":
    main()
