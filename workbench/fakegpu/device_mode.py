"""Makes CPU tensors behave as if they were on an accelerator.

A mark on the storage says "on the host", so views inherit it. Every other tensor is on the device.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from workbench.core.errors import CouldNotRun
from workbench.fakegpu.raised_errors import RaisedErrors

_HOST = torch.device("cpu")
_MAY_MIX = {"copy_", "__set__", "set_", "_has_compatible_shallow_copy_type", "grad", "backward"}
_MAY_MIX |= {"view_as", "reshape_as", "expand_as", "__deepcopy__"}
_INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}


def is_on_host(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return torch._C._has_storage(tensor) and "is_host" in vars(tensor.untyped_storage())


def on_host(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        if torch._C._has_storage(tensor):
            vars(tensor.untyped_storage())["is_host"] = True
    return tensor


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class FakeDeviceMode(TorchFunctionMode):
    """`admit(dtype, is_sent)` raises for a dtype that the device cannot hold, or cannot receive."""

    def __init__(
        self, kind: str, admit: Callable[[torch.dtype, bool], None], errors: RaisedErrors
    ) -> None:
        super().__init__()
        self.device, self.admit, self._errors = torch.device(kind, 0), admit, errors
        self._answers: dict[Any, tuple[Any, Any]] = {  # On the device, and on the host.
            Tensor.device.__get__: (self.device, _HOST),
            Tensor.is_cpu.__get__: (False, True),  # type: ignore[attr-defined]
            Tensor.is_cuda.__get__: (kind == "cuda", False),  # type: ignore[attr-defined]
            Tensor.get_device: (0, -1),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("__get__", "get_device"):
            if func in self._answers and not args[0].is_meta:
                return self._answers[func][is_on_host(args[0])]
            return func(*args)
        if name in ("to", "cpu", "type_as", self.device.type) and isinstance(args[0], Tensor):
            return self._move(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            return args[0]
        if name in ("numpy", "__array__") and not is_on_host(args[0]):
            raise TypeError(f"can't convert a {self.device} tensor to numpy; call .cpu() first")
        if name in ("_parse_to", "device"):
            return func(*args, **kwargs)

        given = list(_tensors((*args, *kwargs.values())))
        hosts = [tensor for tensor in given if is_on_host(tensor)]
        wanted = kwargs.get("device")
        if wanted is None and not given and func in _device._device_constructors():
            wanted = _device.CURRENT_DEVICE
        if wanted is not None:
            if (to_device := self._is_ours(wanted)) is None:
                return func(*args, **kwargs)
            kwargs["device"] = _HOST
            if name in ("as_tensor", "asarray") and (not given or bool(hosts) == to_device):
                args = (torch.as_tensor(args[0], dtype=kwargs.get("dtype")).clone(), *args[1:])
        else:
            to_device = len(hosts) < len(given)
            if to_device and hosts:
                self._refuse_mixing(name, args, hosts)
        kwargs.pop("pin_memory", None)
        result = func(*args, **kwargs)
        for tensor in _tensors([result]):
            if not to_device:
                on_host(tensor)
            elif not (hosts and is_on_host(tensor)):
                self._admit(tensor.dtype, False, is_computed=bool(given))
        return result

    def _admit(self, dtype: torch.dtype, is_sent: bool, is_computed: bool) -> None:
        """To make a tensor from nothing and catch the error is a fair way to ask for a dtype."""
        try:
            self.admit(dtype, is_sent)
        except TypeError as error:
            if is_computed:
                self._errors.throw(error)
            raise

    def _is_ours(self, wanted: Any) -> bool | None:
        """None for the meta device, which is neither ours nor the host."""
        device = (
            torch.device(self.device.type, wanted)
            if isinstance(wanted, int)
            else torch.device(wanted)
        )
        if device.type in ("cpu", "meta"):
            return None if device.type == "meta" else False
        if device.type != self.device.type or device.index:
            reason = f"it uses the device {device}, and this target has only {self.device}"
            self._errors.throw(CouldNotRun(reason))
        return True

    def _refuse_mixing(self, name: str, args: Any, hosts: list[Tensor]) -> None:
        if name in _INDEXING:  # The host may hold the indices, and the values that are assigned.
            is_mixed = is_on_host(args[0]) and not all(map(is_on_host, _tensors(args[1:2])))
        else:
            is_mixed = name not in _MAY_MIX and any(tensor.ndim for tensor in hosts)
        if is_mixed:
            what = f"{name} expected all tensors on one device, but found {self.device} and cpu"
            self._errors.throw(RuntimeError(what))

    def _move(self, name: str, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        was_there = not is_on_host(tensor)
        wanted, dtype = kwargs.pop("device", None), kwargs.pop("dtype", None)
        for arg in (*args, kwargs.pop("other", None)):
            if isinstance(arg, Tensor):
                wanted, dtype = _HOST if is_on_host(arg) else self.device, arg.dtype
            elif isinstance(arg, torch.dtype):
                dtype = arg
            elif isinstance(arg, str | int | torch.device) and not isinstance(arg, bool):
                wanted = arg
        if wanted is None and name not in ("to", "type_as"):
            wanted = name
        to_device = was_there if wanted is None else self._is_ours(wanted)
        if to_device is None:
            return tensor.to("meta", dtype)
        kwargs["copy"] = kwargs.get("copy", False) or to_device != was_there
        moved = tensor.to(dtype or tensor.dtype, **kwargs)
        if to_device:
            self._admit(moved.dtype, not was_there, is_computed=True)
        return moved if to_device else on_host(moved)
