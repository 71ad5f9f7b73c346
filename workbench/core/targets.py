"""Target names. Nothing here imports torch: the worker finds out what hardware there is."""

import os
from dataclasses import dataclass

from workbench.core.chips import CHIPS, Chip
from workbench.core.declarations import FakeDevice, declared
from workbench.core.errors import UsageError


@dataclass(frozen=True)
class Target:
    """Its properties need only the name, which is all that a report or a manifest keeps."""

    name: str
    chip: Chip | None = None
    declaration: FakeDevice | None = None
    cluster: str | None = None  # The address of the Ray cluster whose nodes have the device.

    @property
    def is_emulated(self) -> bool:
        return self.name.startswith("fake:")

    @property
    def is_fake(self) -> bool:
        """It has no timings."""
        return self.is_emulated or self.name == "meta"

    @property
    def family(self) -> str:
        """As "cuda", for "cuda:1" and for "fake:cuda:sm_90"."""
        return self.name.removeprefix("fake:").partition(":")[0]

    def environment(self) -> dict[str, str]:
        hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
        return {**hidden, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"} if self.is_fake else {}


CPU = Target("cpu")


def fake_names() -> list[str]:
    families = dict.fromkeys(chip.family for chip in CHIPS.values())
    return [
        *(f"fake:{family}" for family in families),
        *(f"fake:{chip.family}:{chip.name}" for chip in CHIPS.values()),
        *(f"fake:{name}" for name in declared()),
    ]


def target_names() -> list[str]:
    return ["cpu", "cuda", "rocm", *fake_names(), "meta"]


def unknown_target(name: str) -> UsageError:
    choices = ", ".join(target_names())
    return UsageError(f"unknown target {name!r}; use one of {choices}, or a device torch knows")


def parse(target: str | FakeDevice | None) -> Target | None:
    """None stands for the real accelerator if there is one, else the CPU."""
    if isinstance(target, FakeDevice):
        return Target(f"fake:{target.name}", declaration=target)
    name = str(target or os.environ.get("WORKBENCH_TARGET", "")).strip().lower()
    if not name.startswith("fake"):
        return Target(name) if name else None
    for chip in CHIPS.values():
        if name in (f"fake:{chip.family}", f"fake:{chip.family}:{chip.name}"):
            return Target(f"fake:{chip.family}:{chip.name}", chip=chip)
    if declaration := declared().get(name.removeprefix("fake:")):
        return Target(name, declaration=declaration)
    raise unknown_target(name)
