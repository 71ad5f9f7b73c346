"""Confirms that a layer computes an op, by running its own code on made-up weights and inputs."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from layerops.dispatch.call_site import CallSite


class Match(NamedTuple):
    """`build(site)` gives what takes the place of the layer's forward, or of a global of it."""

    op: str
    build: Callable[[CallSite], Any]
    replaces: str = "forward"


class NotPatchable(Exception):
    """The layer looks like one of our ops, and is not."""


def randn(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


@contextlib.contextmanager
def probe_mode() -> Iterator[None]:
    """Probes run on the CPU, and leave the caller's random numbers as they were."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
        torch.device("cpu"),
        torch._C._DisableAutocast(),
    ):
        yield


def inputs(width: int) -> Iterator[Tensor]:
    """Tiny rows show eps, an offset shows a mean, huge ones a clamp; the ranks show the axis."""
    sizes = torch.tensor([1e-4, 1e-2, 1, 3, 30, 1e4], dtype=torch.float32)[:, None]
    rows = (randn(2, len(sizes), width) + 0.5) * sizes
    yield rows
    yield rows.unflatten(1, (2, 3))


def mocked_forward(module: Module, forward: Any = None, **parts: Any) -> Callable[..., Any]:
    """The layer's forward, on a copy with other parts. It is in training, so dropout shows."""
    double = copy.copy(module)
    vars(double).update(parts, training=True)
    return partial(forward or type(module).forward, double)


def outputs_match(theirs: Callable[[], Any], ours: Callable[[], Any]) -> bool:
    try:
        found = tree_leaves(theirs())
    except Exception:  # It does not take what the op takes.
        return False
    wanted = tree_leaves(ours())
    return len(found) == len(wanted) and all(map(_is_close, found, wanted))


def _is_close(found: Any, wanted: Tensor) -> bool:
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    size = wanted.abs().amax(-1, keepdim=True)
    return bool(((found - wanted).abs() <= 1e-5 * size).all())


def takes_one_tensor(module: Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2
