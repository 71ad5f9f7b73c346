"""Tensors with no values: shapes, dtypes and strides at any size."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.core.errors import CouldNotRun
from workbench.core.targets import Target
from workbench.core.tracebacks import describe, users_line
from workbench.devices.device import Device
from workbench.fakegpu.raised_errors import RaisedErrors

_NEEDS_VALUES = re.compile("meta tensor|meta device type|Meta kernel|data-independent|Meta tensors")


class _NoValues(TorchFunctionMode):
    def __init__(self, errors: RaisedErrors) -> None:
        super().__init__()
        self._errors = errors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and args[0].is_meta:
            what = f"it takes a tensor's address{users_line()}, and on meta there is none"
            self._errors.throw(CouldNotRun(what))
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            if _NEEDS_VALUES.search(str(error)):
                self._errors.throw(error, is_probed=True)
            raise


class MetaDevice(Device):
    has_values = False

    def __init__(self, target: Target) -> None:
        super().__init__(target, torch.device("meta"))

    def describe(self) -> str:
        return "meta tensors: shapes, dtypes and strides were checked, and no values"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), _NoValues(self.errors):
            yield

    def refuse_if_at_fault(self, error: Exception) -> None:
        if _NEEDS_VALUES.search(str(error)):
            raise CouldNotRun(f"it needs values, and meta has none: {describe(error)}")
        super().refuse_if_at_fault(error)
