"""`warm_up`: does all loading and compiling before the first real request."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerops.dispatch import scope
from layerops.dispatch.registry import OPS

# Compilers treat a size of one apart, and decide from the first larger one whether to use threads.
_BATCHES = (256, 1)


def warm_up(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Call a model, a layer or an op once, and prepare each op that it uses for any batch size.

    What is prepared is what would run here, so call it inside your `layerops.use` block.
    """
    outer, seen = scope.current.get(), dict[Any, tuple[str, tuple[Any, ...]]]()

    def capture(name: str, *given: Any) -> Any:
        kinds = ((g.dtype, g.device, g.shape[-1]) if isinstance(g, Tensor) else g for g in given)
        seen.setdefault((name, *kinds), (name, given))
        return OPS[name].spec.reference(*given)

    with torch.no_grad():
        with scope.extended({name: partial(capture, name) for name in OPS}):
            function(*args, **kwargs)
        for name, given in seen.values():
            op, batched = OPS[name], OPS[name].spec.batched
            flat = [g.reshape(-1, g.shape[-1]) for g in given[: op.spec.rowwise]]
            given = (*flat, *given[len(flat) :])
            for size in _BATCHES:
                resized = [g.new_zeros(size, *g.shape[1:]) for g in given[:batched]]
                with scope.extended(outer.choices):
                    op.run(*resized, *given[batched:])
