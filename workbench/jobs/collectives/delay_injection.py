"""Makes a rank pause before each line of a collective, so that the others get far ahead."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from layerops.collectives import cpu, gpu
from workbench.core.tracebacks import is_users_file

_PAUSE_SECONDS = 0.003  # Long enough for a rank that sleeps in a barrier to wake and run on.
_PAUSES_A_LINE = 2  # So that a long loop does not take minutes.
_OWN_KERNELS = (cpu.__file__, gpu.__file__)


@contextlib.contextmanager
def delayed(is_slowed: bool, is_spaced: bool) -> Iterator[None]:
    """Surrounds one call. With `is_spaced`, the ranks wait for each other first."""
    if is_spaced:
        torch.distributed.barrier()
    with _line_by_line() if is_slowed else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _line_by_line() -> Iterator[None]:
    visits = Counter[tuple[str, int]]()

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        visits[place := (frame.f_code.co_filename, frame.f_lineno)] += event == "line"
        if event == "line" and visits[place] <= _PAUSES_A_LINE:
            time.sleep(_PAUSE_SECONDS)
        return on_line

    def on_call(frame: FrameType, *_: Any) -> Any:
        file = frame.f_code.co_filename
        return on_line if file in _OWN_KERNELS or is_users_file(file) else None

    time.sleep(_PAUSE_SECONDS)  # A candidate may have no Python of its own.
    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)
