"""Tuning tables: the keyword arguments that won for a kernel, by hardware, dtypes and size."""

import math
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from layerops.dispatch.documents import documents
from layerops.dispatch.guards import TensorType
from layerops.dispatch.hardware import hardware_name
from layerops.logs import summary, warn_once

# These pass, and say nothing about a kernel or its settings.
OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)
CACHE_SIZE = 4096


def sizes_of(args: tuple[Any, ...]) -> tuple[int, ...]:
    """What a tuning is keyed by: each tensor's rows and width, then what those leave open."""
    shapes = [arg.shape or (1,) for arg in args if isinstance(arg, Tensor)]
    return (
        *(size for shape in shapes for size in (math.prod(shape[:-1]), shape[-1])),
        *(int(arg) for arg in args if isinstance(arg, int)),
        *(shape[-2] for shape in shapes if len(shape) > 2),
    )


def float_dtypes(args: Iterable[Any]) -> list[str]:
    dtypes = {arg.dtype for arg in args if isinstance(arg, (Tensor, TensorType))}
    return sorted(str(each).removeprefix("torch.") for each in dtypes if each.is_floating_point)


def _distance(timed: list[int], sizes: tuple[int, ...], tensors: int) -> tuple[float, ...]:
    """By ratio, for which asinh is a logarithm that takes zero. Rows and widths count first."""
    ratios = [abs(math.asinh(a) - math.asinh(b)) for a, b in zip(timed, sizes)]
    return sum(ratios[: 2 * tensors]), abs(len(timed) - len(sizes)), sum(ratios)


class TuningTable:
    def __init__(self, subject: str, winners: list[dict[str, Any]]) -> None:
        self.subject, self.winners = subject, winners
        self._nearest = lru_cache(CACHE_SIZE)(self._find_nearest)

    def _find_nearest(
        self, device: torch.device, dtypes: tuple[str, ...], sizes: tuple[int, ...], tensors: int
    ) -> dict[str, Any]:
        ours = hardware_name(device), list(dtypes)
        winners = [each for each in self.winners if (each["hardware"], each["dtypes"]) == ours]
        if not winners:
            return {}
        return min(winners, key=lambda each: _distance(each["sizes"], sizes, tensors))["parameters"]

    def parameters(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """Those that won on this hardware, at the nearest size that was timed."""
        if not self.winners:
            return {}
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        dtypes = tuple(float_dtypes(tensors))
        return self._nearest(tensors[0].device, dtypes, sizes_of(args), len(tensors))

    def attempt(self, run: Callable[[dict[str, Any]], Any], args: tuple[Any, ...]) -> Any:
        """`run(parameters)`. If it raises with them and not without, the table is left out."""
        parameters = {}
        try:
            return run(parameters := self.parameters(args))
        except Exception as error:
            if not parameters:
                raise
            result = run({})
            if not isinstance(error, OUT_OF_MEMORY):
                self.winners = []
                warn_once(
                    f"the tuning of {self.subject} is left out, "
                    f"since it raises with {parameters} ({summary(error)})"
                )
            return result

    def applied(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """For a kernel that leaves its inputs alone."""
        if not self.winners:
            return kernel
        return lambda *args: self.attempt(lambda parameters: kernel(*args, **parameters), args)


@cache
def tuning_table(op: str, kernel: str, digest: str = "") -> TuningTable:
    """A table counts only for the very source that was tuned."""
    tables = [each.content for each in documents("tuning", op) if each.content["kernel"] == kernel]
    winners = [each for table in tables if table["digest"] == digest for each in table["winners"]]
    if digest and tables and not winners:
        warn_once(f"{kernel} as {op} runs untuned: its tables are for other versions of its source")
    return TuningTable(f"{kernel} as {op}", winners)
