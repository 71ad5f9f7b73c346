"""How much memory and how many cores a job may use."""

import os
import sys
from pathlib import Path

from workbench.core.errors import UsageError


def memory_limit() -> int:
    """The most that a job may hold: half the machine, or 3/4 of a JupyterHub or Binder limit."""
    if gigabytes := os.environ.get("WORKBENCH_MEMORY_GB"):
        try:
            return int(float(gigabytes) * 2**30)
        except ValueError:
            raise UsageError(f"WORKBENCH_MEMORY_GB must be a number, not {gigabytes!r}") from None
    if (limit := os.environ.get("MEM_LIMIT", "")).isdigit():
        return int(limit) * 3 // 4
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quota = Path("/sys/fs/cgroup/cpu.max")  # A container's share, which torch does not see.
    if quota.exists() and (limit := quota.read_text().split())[0] != "max":
        return min(cores, max(1, int(limit[0]) // int(limit[1])))
    return cores
