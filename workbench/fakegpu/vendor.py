"""A declared accelerator, programmed through PyTorch: its packages mocked, its dtypes enforced."""

import sys
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch

from workbench.core.case import dtype_name
from workbench.core.declarations import FakeDevice
from workbench.core.errors import UsageError
from workbench.fakegpu.accelerator import DEVICE_CALLS, FakeAccelerator, answering, patched
from workbench.fakegpu.context import Context
from workbench.fakegpu.mocks import Mock, Vendor


class FakeVendor(FakeAccelerator):
    def __init__(self, context: Context, declaration: FakeDevice) -> None:
        name = declaration.name
        if name in ("cpu", "cuda", "meta") or not name.isidentifier():
            raise UsageError(f"a fake device cannot be called {name!r}")
        try:
            torch.device(name)
        except RuntimeError:
            torch.utils.rename_privateuse1_backend(name)
        super().__init__(context, name)
        self._sent = {dtype_name(dtype) for dtype in declaration.dtypes}
        self._held = self._sent | {dtype_name(dtype) for dtype in declaration.working_dtypes}

        usual = {f"torch.{name}.{call}": answer for call, answer in DEVICE_CALLS.items()}
        usual[f"torch.{name}.is_bf16_supported"] = "bfloat16" in self._sent
        packages = (*declaration.packages, f"torch.{name}")
        vendor = Vendor(packages, usual | dict(declaration.answers), self._record, context.errors)
        sys.meta_path.insert(0, vendor)
        # Outside the user's code it is absent, or torch.compile would ask it for a back end.
        setattr(torch, name, SimpleNamespace(**{call: answering(0) for call in DEVICE_CALLS}))
        self._module = (
            torch,
            name,
            sys.modules.setdefault(f"torch.{name}", Mock(f"torch.{name}", vendor)),
        )
        self.patches.append(self._module)
        setattr(torch.ops, name, Mock(f"torch.ops.{name}", vendor))
        setattr(torch.Tensor, name, lambda tensor, *_, **__: tensor.to(name))
        setattr(torch.Tensor, f"is_{name}", property(lambda tensor: tensor.device.type == name))

    def with_its_module(self) -> AbstractContextManager[object]:
        """`torch.<name>` alone, with no other patch."""
        return patched([self._module])

    def _record(self, call: str) -> None:
        if self._is_running:
            self.context.listener.on_mocked_call(call)

    def lacks(self, dtype: torch.dtype) -> bool:
        return dtype.is_floating_point and dtype_name(dtype) not in self._sent

    def admit(self, dtype: Any, is_sent: bool) -> None:
        known = self._sent if is_sent else self._held
        if dtype.is_floating_point and dtype_name(dtype) not in known:
            verb = "cannot be sent" if is_sent else "has no"
            raise TypeError(
                f"{self.kind} {verb} {dtype_name(dtype)}, only {', '.join(sorted(known))}"
            )
