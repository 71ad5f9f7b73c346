"""Tensors with no values: shapes, dtypes and strides at any size."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.devices.device import Device
from workbench.devices.targets import Target
from workbench.errors import CouldNotRun
from workbench.tracebacks import describe, users_line

_NEEDS_VALUES = re.compile("meta tensor|meta device type|Meta kernel|data-independent|Meta tensors")


class _NoPointers(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and args[0].is_meta:
            raise CouldNotRun(
                f"it takes a tensor's address{users_line()}, and on meta there is none"
            )
        return func(*args, **(kwargs or {}))


class MetaDevice(Device):
    has_values = False

    def __init__(self, target: Target) -> None:
        super().__init__(target, torch.device("meta"))

    def describe(self) -> str:
        return "meta tensors: shapes, dtypes and strides were checked, and no values"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with _NoPointers():
            yield

    def refuse_if_at_fault(self, error: Exception) -> None:
        if _NEEDS_VALUES.search(str(error)):
            raise CouldNotRun(f"it needs values, and meta has none: {describe(error)}")
        super().refuse_if_at_fault(error)
