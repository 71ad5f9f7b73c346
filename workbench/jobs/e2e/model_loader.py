"""Loads a model and makes its inputs, in the worker."""

import contextlib
import copy
import io
import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from workbench.candidates.loader import load
from workbench.core.errors import CouldNotRun, UsageError
from workbench.core.resources import memory_limit
from workbench.core.tracebacks import headline
from workbench.jobs.requests import ModelRequest

PROMPT = (
    "A lighthouse keeper wrote in the log every evening: the wind, the height of the waves, and "
    "the 3 or 4 ships that passed. In March 1911 the entries stop for nine days.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Question: Why does a compass needle point north?\nAnswer: The needle is a small magnet, and"
)
_IMAGE_PROMPT = "Describe this image."
_RANDOM_TOKENS, _MOST_TOKENS = 48, 4096


@dataclass
class Loaded:
    model: Any
    tokenizer: Any  # None if the model has none.
    inputs: dict[str, Any]


def _explained(name: str, error: Exception) -> CouldNotRun:
    from huggingface_hub.errors import GatedRepoError

    if "trust_remote_code" in str(error):
        return CouldNotRun(
            f"{name} has code of its own, which was not run; if you trust it, "
            "pass trust_remote_code=True, or --trust-remote-code"
        )
    if isinstance(error.__cause__, GatedRepoError):
        return CouldNotRun(
            f"{name} is gated: accept its terms on the Hub, then run `hf auth login`"
        )
    where = "that folder" if os.path.isdir(name) else "the Hub, and it is no folder here"
    return CouldNotRun(f"cannot load the model {name} from {where}\n{headline(error)}")


def _require_room(name: str, model: Any) -> None:
    size, limit = sum(weight.nbytes for weight in model.parameters()), memory_limit()
    if 2 * size > limit:
        raise CouldNotRun(
            f"{name} is too large: its weights take {size / 2**30:.1f} GB, a comparison takes up "
            f"to twice that, and the limit is {limit / 2**30:.1f} GB (WORKBENCH_MEMORY_GB sets it)"
        )


def _pretrained(request: ModelRequest) -> Any:
    import transformers

    name, trust = request.name, {"trust_remote_code": request.trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **trust)
        sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = (
            transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        )
        if config.is_encoder_decoder or any("Masked" in n for n in config.architectures or ()):
            raise CouldNotRun(f"{name} is not a decoder-only language or vision-language model")
        dtype = getattr(torch, request.dtype) if request.dtype else config.dtype or torch.float32
        with torch.device("meta"):  # Its size, before any weight is fetched.
            _require_room(name, kind.from_config(config, dtype=dtype, **trust))
        return kind.from_pretrained(name, dtype=dtype, use_kernels=False, **trust)
    except (OSError, ValueError, ImportError) as error:
        raise _explained(name, error) from None


def _given(request: ModelRequest) -> Any:
    saved = request.saved
    source = io.BytesIO(saved) if isinstance(saved, bytes) else str(saved)
    try:  # The caller's own object, pickled a moment ago.
        model = torch.load(source, "cpu", weights_only=False, mmap=isinstance(saved, str))
    except Exception as error:
        raise CouldNotRun(f"the model does not load in the worker: {headline(error)}") from None
    if not hasattr(model, "generate"):
        raise UsageError(f"{type(model).__name__} is not a transformers model that generates")
    _require_room(request.name, model)
    # A constructor tells transformers, for this process, which outputs its class can record.
    with contextlib.suppress(TypeError), torch.device("meta"):
        type(model)(copy.deepcopy(model.config))
    if request.dtype:  # As from_pretrained does, this leaves rotary frequencies in float32.
        for weight in (weight for weight in model.parameters() if weight.is_floating_point()):
            weight.data = weight.data.to(getattr(torch, request.dtype))
    return model


def _with_image(request: ModelRequest, model: Any) -> dict[str, Any]:
    import PIL.Image
    import transformers

    if type(model.config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise UsageError(f"{request.name} takes no image")
    try:
        image = PIL.Image.open(io.BytesIO(request.image or b"")).convert("RGB")
    except OSError:
        raise UsageError("the image is not in a format that Pillow reads") from None
    try:
        processor = transformers.AutoProcessor.from_pretrained(
            request.name, trust_remote_code=request.trust_remote_code
        )
    except (OSError, ValueError, ImportError) as error:
        raise CouldNotRun(f"cannot load the processor of {request.name}: {error}") from None
    # One tile runs the same layers as seventeen.
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = False
    content = [{"type": "image"}, {"type": "text", "text": request.prompt or _IMAGE_PROMPT}]
    turn = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(turn, add_generation_prompt=True)
    return dict(processor(text=text, images=[image], return_tensors="pt"))


def _inputs(request: ModelRequest, model: Any, tokenizer: Any) -> dict[str, Any]:
    if request.inputs:
        return load(request.inputs)
    if request.image is not None:
        return _with_image(request, model)
    if tokenizer is not None:
        return dict(
            tokenizer(PROMPT if request.prompt is None else request.prompt, return_tensors="pt")
        )
    if request.prompt is not None:
        raise UsageError(f"{request.name} has no tokenizer for the prompt; give inputs= instead")
    words, random = model.get_input_embeddings().num_embeddings, torch.Generator().manual_seed(0)
    return {"input_ids": torch.randint(words, (1, _RANDOM_TOKENS), generator=random)}


def _require_length(model: Any, inputs: dict[str, Any], new_tokens: int) -> None:
    if not isinstance(inputs.get("input_ids"), Tensor) or inputs["input_ids"].numel() == 0:
        raise UsageError("the input has no tokens: it needs a prompt, or input_ids")
    if (count := inputs["input_ids"].numel()) > _MOST_TOKENS:
        raise UsageError(f"the input has {count:,} tokens; the limit is {_MOST_TOKENS:,}")
    room = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if room and (length := inputs["input_ids"].shape[-1] + new_tokens) > room:
        raise UsageError(f"the input and the new tokens are {length:,}; the model takes {room:,}")


def load_model(request: ModelRequest) -> Loaded:
    if not find_spec("transformers"):
        raise UsageError("e2e needs the `models` extra; `workbench doctor` shows how to add it")
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()  # Of downloads.
    model = (_pretrained(request) if request.saved is None else _given(request)).eval()
    tokenizer = None
    with contextlib.suppress(OSError, ValueError, ImportError):
        if model.name_or_path:
            found = transformers.AutoTokenizer.from_pretrained(
                model.name_or_path, trust_remote_code=request.trust_remote_code
            )
            # With no files of its own, a tokenizer loads all the same, and knows no words.
            tokenizer = found if len(found) > len(found.all_special_ids) + 1 else None
    inputs = _inputs(request, model, tokenizer)
    _require_length(model, inputs, request.new_tokens)
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            inputs[name] = value.to("cpu", model.dtype if value.is_floating_point() else None)
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    return Loaded(model, tokenizer, inputs)
