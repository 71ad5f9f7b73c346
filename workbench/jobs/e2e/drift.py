"""Runs a model once, and measures how far it has come from another run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.core.reports.model import TOP_K, Distance
from workbench.jobs.e2e.model_loader import Loaded
from workbench.numerics.tolerance import as_rows

_MOST_TOKENS = 256  # Of each block's output, evenly spaced.
_ROWS_AT_ONCE = 16


@dataclass
class Trace:
    blocks: dict[str, Tensor]
    logits: Tensor


def blocks_of(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, torch.nn.ModuleList):
            yield prefix + name, child
        else:
            yield from blocks_of(child, f"{prefix}{name}.")


def trace(loaded: Loaded, forward: Callable[..., Any] | None = None) -> Trace:
    blocks: dict[str, Tensor] = {}
    mask = loaded.inputs["attention_mask"]
    is_real = mask.flatten().nonzero()[:, 0]  # Padding may hold anything.

    def keep(name: str, _: Any, __: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor):
            rows = as_rows(hidden)[is_real] if hidden.shape[:-1] == mask.shape else as_rows(hidden)
            blocks[name] = rows[:: -(-len(rows) // _MOST_TOKENS)].clone()

    hooks = [
        block.register_forward_hook(partial(keep, name)) for name, block in blocks_of(loaded.model)
    ]
    try:
        logits = (loaded.model if forward is None else forward)(
            **loaded.inputs, use_cache=False
        ).logits
    finally:
        for hook in hooks:
            hook.remove()
    return Trace(blocks, as_rows(logits)[is_real])


def per_token(rows: Tensor, original: Tensor) -> Tensor:
    """Each token against its own length: the first token's huge values would hide all others."""
    rows, original = rows.double(), original.double()
    drift = (rows - original).norm(dim=1) / original.norm(dim=1).clamp(min=1e-30)
    return drift.nan_to_num(torch.inf, torch.inf)


def distance(run: Trace, original: Trace) -> Distance:
    measures = []
    for ours, theirs in zip(run.logits.split(_ROWS_AT_ONCE), original.logits.split(_ROWS_AT_ONCE)):
        is_open = theirs != -torch.inf  # Some models forbid tokens.
        new, old = (each.double().log_softmax(1) for each in (ours, theirs))
        kl = (old.exp() * (old - new)).where(is_open, 0).sum(1).nan_to_num(torch.inf, torch.inf)
        tops = [each.topk(min(TOP_K, each.shape[1])).indices for each in (ours, theirs)]
        shared = (tops[0][:, :, None] == tops[1][:, None]).any(2).double().mean(1)
        drift = per_token(ours.where(is_open, 0), theirs.where(is_open, 0))
        measures.append(torch.stack((kl, drift, ours.argmax(1) == theirs.argmax(1), shared), 1))
    return Distance(*torch.cat(measures).mean(0).tolist())
