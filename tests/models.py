"""Tiny random models of each family, with norm weights that are not all the same."""

import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GPT = {
    "vocab_size": 200,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 4,
    "eos_token_id": None,
    "bos_token_id": 1,
    "pad_token_id": 0,
}
_SEEING = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_QWEN_TEXT = SIZES | {
    "rope_parameters": {"rope_type": "default", "mrope_section": [2, 2, 4], "rope_theta": 1e4}
}
_QWEN_TOKENS = {
    "image_token_id": 199,
    "video_token_id": 198,
    "vision_start_token_id": 197,
    "vision_end_token_id": 196,
}
_OPTIONS = {
    "gpt2": _GPT,
    "gptj": _GPT | {"rotary_dim": 8},
    "llava": {
        "text_config": SIZES | {"model_type": "llama"},
        "vision_config": _SEEING | {"model_type": "clip_vision_model"},
        "image_token_index": 199,
    },
    "qwen2_vl": {
        "text_config": _QWEN_TEXT,
        "vision_config": {
            "depth": 2,
            "embed_dim": 32,
            "hidden_size": 64,
            "num_heads": 2,
            "patch_size": 4,
        },
        **_QWEN_TOKENS,
    },
}


def tiny(family="llama", dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_OPTIONS.get(family, SIZES) | changes)
    sees = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=dtype).eval()
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


def inputs_for(family="llama", batch=1):
    random = torch.Generator().manual_seed(1)
    tokens = torch.randint(2, 190, (batch, 40), generator=random)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if family == "llava":
        tokens[:, 2:18] = 199
        inputs["pixel_values"] = torch.randn(1, 3, 32, 32, generator=random)
    if family == "qwen2_vl":
        tokens[:, 1], tokens[:, 2:8], tokens[:, 8] = 197, 199, 196
        inputs["pixel_values"] = torch.randn(24, 96, generator=random)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 6]])
        inputs["mm_token_type_ids"] = (tokens == 199).int()
    return inputs
