"""Layer kernels for production. Each op runs the fastest implementation that takes its input."""

from collections.abc import Callable
from typing import Any

from layerops import nn
from layerops.collectives.entry import all_reduce
from layerops.dispatch.entry import public_function
from layerops.dispatch.implementation import Unsupported
from layerops.dispatch.inductor import compilations
from layerops.dispatch.own_layers import own_layer
from layerops.dispatch.registry import OPS, use, warm_up
from layerops.dispatch.scope import record
from layerops.dispatch.traits import kernel
from layerops.integrations.patch import patch

globals().update({name: public_function(op) for name, op in OPS.items()})

__all__ = [
    "Unsupported",
    "all_reduce",
    "compilations",
    "kernel",
    "nn",
    "patch",
    "record",
    "use",
    "warm_up",
]
__all__ += OPS


def __getattr__(name: str) -> Callable[..., Any]:
    """A layer of the user's own, once it has been promoted."""
    if name.startswith("_"):
        raise AttributeError(name)
    return globals().setdefault(name, own_layer(name))
