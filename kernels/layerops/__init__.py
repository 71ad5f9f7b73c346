"""Layer kernels for production. Each op runs the fastest implementation that takes its input."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from layerops.dispatch.entry import public_function
from layerops.dispatch.limits import kernel
from layerops.dispatch.op import Unsupported
from layerops.dispatch.registry import OPS, use
from layerops.dispatch.scope import record

globals().update({name: public_function(op) for name, op in OPS.items()})

__all__ = ["Unsupported", "kernel", "record", "use"]
__all__ += OPS

if TYPE_CHECKING:

    def __getattr__(op: str) -> Callable[..., Any]: ...
