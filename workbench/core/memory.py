"""The limit on the memory of a job."""

import os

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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
