"""What the workbench has shipped: promoted kernels and tuning tables, as JSON beside the source.

They lie in `layerops.promoted`, and in each package of the entry-point group `layerops.kernels`.
"""

import importlib
import json
import math
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from layerops.dispatch.limits import limits_of

FORMAT = 1


def _documents(suffix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """A user's package comes before ours."""
    for package in (
        *(p.module for p in entry_points(group="layerops.kernels")),
        "layerops.promoted",
    ):
        spec = find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            for path in sorted(Path(folder).glob(f"*.{suffix}.json")):
                document = json.loads(path.read_bytes())
                if document["format"] > FORMAT:
                    raise RuntimeError(f"{path} needs a newer kernel-workbench; upgrade it")
                yield package, document


def hardware_name(device: torch.device) -> str:
    if device.type != "cpu":
        return getattr(torch.get_device_module(device), "get_device_name", str)(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def sizes_of(args: tuple[Any, ...]) -> tuple[int, ...]:
    """What a tuning is keyed by: the rows and the width of each tensor."""
    shapes = (arg.shape or (1,) for arg in args if isinstance(arg, Tensor))
    return tuple(size for shape in shapes for size in (math.prod(shape[:-1]), shape[-1]))


def float_dtypes(args: tuple[Any, ...]) -> list[str]:
    dtypes = {arg.dtype for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()}
    return sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)


@dataclass
class Tuning:
    """The keyword arguments that won on this hardware, at the nearest size that was timed."""

    winners: list[dict[str, Any]]
    _chosen: dict[Any, dict[str, Any]] = field(default_factory=dict)

    def parameters(self, args: tuple[Any, ...]) -> dict[str, Any]:
        if not self.winners:
            return {}
        device = next(arg.device for arg in args if isinstance(arg, Tensor))
        dtypes, sizes = float_dtypes(args), [size.bit_length() for size in sizes_of(args)]
        if (key := (device, *dtypes, *sizes)) not in self._chosen:
            hardware = hardware_name(device)
            nearest: dict[str, Any] = min(
                (w for w in self.winners if w["hardware"] == hardware and w["dtypes"] == dtypes),
                key=lambda w: sum(abs(s.bit_length() - ours) for s, ours in zip(w["sizes"], sizes)),
                default={"parameters": {}},
            )
            self._chosen[key] = nearest["parameters"]
        return self._chosen[key]


@cache
def tuning(op: str, kernel: str, digest: str = "") -> Tuning:
    """A table counts only for the very source that was tuned."""
    tables = (table for _, table in _documents("tuning"))
    ours = (t for t in tables if (t["op"], t["kernel"], t["digest"]) == (op, kernel, digest))
    return Tuning([winner for table in ours for winner in table["winners"]])


@dataclass
class Promoted:
    package: str
    manifest: dict[str, Any]

    def load(self, address: str) -> Callable[..., Any]:
        module, _, name = address.partition(":")
        return getattr(importlib.import_module(f"{self.package}.{module}"), name)

    @cached_property
    def name(self) -> str:
        return self.manifest["kernel"].partition(":")[2]

    @cached_property
    def function(self) -> Callable[..., Any]:
        return self.load(self.manifest["kernel"])

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Only what it was checked on: its device and dtypes, within its own limits."""
        given = (*args, *kwargs.values())
        devices = {arg.device.type for arg in given if isinstance(arg, Tensor)}
        if (
            devices != {self.manifest["device"]}
            or float_dtypes(given) not in self.manifest["dtypes"]
        ):
            return False
        supports = limits_of(self.function).supports
        return supports is None or supports(*args, **kwargs)

    def parameters(self, args: tuple[Any, ...]) -> dict[str, Any]:
        return tuning(self.manifest["op"], self.name, self.manifest["digest"]).parameters(args)


@cache
def promoted() -> dict[str, list[Promoted]]:
    found: dict[str, list[Promoted]] = {}
    for package, manifest in _documents("kernel"):
        found.setdefault(manifest["op"], []).append(Promoted(package, manifest))
    return found
