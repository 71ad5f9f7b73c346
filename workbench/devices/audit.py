"""A real GPU whose Triton launches are first emulated, on copies in the host's memory.

The hardware forgives most reads out of bounds, undefined lanes and races. The emulator does not.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import CouldNotRun, KernelFault
from workbench.core.targets import Target
from workbench.devices.device import Device
from workbench.fakegpu.triton import driver, frontend
from workbench.fakegpu.triton.launch import Launch
from workbench.fakegpu.triton.lowering import Lowering

_MOST_BYTES = 2**20  # In one argument's storage. A larger launch only runs on the device.


class _TooLarge(Exception):
    pass


class AuditedGpu(Device):
    def __init__(
        self, target: Target, torch_device: torch.device, still_working: Callable[[], None]
    ) -> None:
        super().__init__(target, torch_device)
        self._still_working = still_working
        self._audited: set[int] | None = None
        driver.before_real_launches(self._audit)

    @contextlib.contextmanager
    def auditing(self) -> Iterator[None]:
        self._audited = set()
        try:
            yield
        finally:
            self._audited = None

    def _audit(self, compiled: driver.Compiled, grid: driver.Grid, values: Sequence[Any]) -> None:
        # Once for each variant, since an autotuner launches it hundreds of times.
        if self._audited is None or id(compiled) in self._audited:
            return
        self._audited.add(id(compiled))
        is_generated = compiled.source.fn.__module__.startswith("torch._inductor")
        if is_generated or torch.cuda.is_current_stream_capturing():
            return
        try:
            with torch._C._DisableTorchDispatch():
                copies = _on_the_host(tuple(values), {})
            lowering = Lowering.of(bool(torch.version.hip), compiled.options)
            frontend.emulate(
                Launch(self.context, grid, self._still_working, lowering), *compiled, copies
            )
        except _TooLarge:
            pass
        except KernelFault as fault:
            self.errors.throw(fault)
        except CouldNotRun:
            self.observations.note(
                f"{compiled.source.name} cannot be emulated, so its accesses were not checked."
            )


def _on_the_host(value: Any, storages: dict[int, torch.UntypedStorage]) -> Any:
    """Views of one storage stay views of one storage."""
    if isinstance(value, tuple):
        items = [_on_the_host(item, storages) for item in value]
        return getattr(value, "_make", tuple)(items)
    if isinstance(getattr(value, "base", None), Tensor):  # A descriptor, or `triton.reinterpret`.
        value = copy.copy(value)
        value.base = _on_the_host(value.base, storages)
    if not isinstance(value, Tensor):
        return value
    storage = value.untyped_storage()
    if storage.nbytes() > _MOST_BYTES:
        raise _TooLarge
    if storage.data_ptr() not in storages:
        storages[storage.data_ptr()] = torch.UntypedStorage(storage.nbytes()).copy_(storage)
    geometry = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(
        storages[storage.data_ptr()], *geometry
    )
