"""The families of values, each aimed at a kind of fault."""

import math
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Generator, Tensor

SAMPLE = Path(__file__).with_name("smollm2_activations.safetensors")
_SCALES = {"tiny": 1e-3, "wide": 30.0}
# Families whose rounding errors are independent enough for their mean to show a bias.
SPREAD = ("normal", "tiny", "wide")


@cache
def _captured() -> Tensor:
    return load_file(SAMPLE)["norm_inputs"].float()


def tiled(source: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`source`, repeated or cut along each dimension."""
    for dim, size in enumerate(shape):
        if size != source.shape[dim]:
            source = source[(slice(None),) * dim + (torch.arange(size) % source.shape[dim],)]
    return source


def activation(family: str, shape: tuple[int, ...], ordinal: int, random: Generator) -> Tensor:
    """Float32 values for a call's `ordinal`-th activation."""
    rows = torch.randn(math.prod(shape[:-1]), shape[-1] if shape else 1, generator=random)
    height, width = rows.shape
    if rows.numel() == 0 or rows.is_meta:
        return rows.view(shape)

    def columns(count: int) -> Tensor:
        return torch.randint(width, (count,), generator=random)

    match family:
        case "tiny" | "wide":
            rows *= _SCALES[family]
        case "offset":
            rows += 100
        case "opposed":  # Products of the first two activations are hugely negative.
            rows += 100 if ordinal % 2 else -100
        case "outlier":
            chosen = torch.arange(0, height, 2)
            rows[chosen, columns(len(chosen))] = 300.0 - 600.0 * (chosen % 4 // 2)
        case "zeros":  # As padding tokens are.
            rows[::3] = 0
        case "nan":
            rows[torch.randint(height, (1,), generator=random), columns(1)] = math.nan
        case "real":
            shuffled = _captured()[torch.randperm(len(_captured()), generator=random)]
            rows = tiled(shuffled, (height, width))
    return rows.reshape(shape)


def weight(family: str, usual: Tensor, random: Generator) -> Tensor:
    if family == "small":  # Lost when added to one in a half float, the same way everywhere.
        return 0.003 + 0.0003 * torch.randn(usual.shape, generator=random)
    if family == "signed":
        return 3 * usual * torch.randn(usual.shape, generator=random)
    return usual
