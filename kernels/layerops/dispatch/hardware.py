"""What a device is, and whether a check on one GPU holds for another."""

import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch


@cache
def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def hardware_name(device: torch.device) -> str:
    if device.type == "cpu":
        return _processor()
    return getattr(torch.get_device_module(device), "get_device_name", str)(device)


def chip_of(device: torch.device) -> dict[str, Any]:
    """A GPU, as a manifest records it. torch calls both vendors' "cuda"."""
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # Its name ends with features, as in "gfx942:sramecc+:xnack-".
        return {"family": "rocm", "name": properties.gcnArchName.partition(":")[0]}
    major, minor = torch.cuda.get_device_capability(device)
    return {
        "family": "cuda",
        "name": f"sm_{major}{minor}",
        "capability": [major, minor],
        "shared_bytes": properties.shared_memory_per_block_optin,
    }


def is_compatible(checked: dict[str, Any], device: torch.device) -> bool:
    """For NVIDIA, a chip that is no older and no smaller. AMD's differ even in their warp size."""
    chip = chip_of(device)
    if checked["family"] != chip["family"]:
        return False
    if "capability" in checked:
        return all(chip[limit] >= checked[limit] for limit in ("capability", "shared_bytes"))
    return checked["name"] in (chip["name"], hardware_name(device))
