"""Fake accelerators that are programmed through PyTorch. Each is one declaration."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any


@dataclass(frozen=True)
class FakeDevice:
    """The target `fake:<name>`.

    `dtypes` are the floats that may be sent to it; `working_dtypes` may only be made on it, by a
    cast. Every module under `packages` imports, as a mock. `answers` gives, by dotted name, what
    the calls whose answer matters return. `torch.<name>` has the usual device calls.
    """

    name: str
    dtypes: tuple[str, ...] = ("float32", "float16", "bfloat16")
    working_dtypes: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    answers: Mapping[str, Any] = field(default_factory=dict, hash=False)


_HABANA = "habana_frameworks.torch"
BUILT_IN = (
    FakeDevice(
        "hpu",
        dtypes=("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
        packages=("habana_frameworks",),
        answers={
            f"{_HABANA}.utils.internal.is_lazy": False,
            f"{_HABANA}.core.mark_step": None,
            f"{_HABANA}.hpu.synchronize": None,
            f"{_HABANA}.hpu.is_available": True,
            f"{_HABANA}.hpu.device_count": 1,
            f"{_HABANA}.hpu.current_device": 0,
        },
    ),
    FakeDevice(
        "spyre", dtypes=("float16",), working_dtypes=("float32",), packages=("torch_spyre",)
    ),
)


def declared() -> dict[str, FakeDevice]:
    """Ours, and those that installed packages publish in the group `workbench.devices`."""
    published = [point.load() for point in entry_points(group="workbench.devices")]
    return {device.name: device for device in (*BUILT_IN, *published)}
