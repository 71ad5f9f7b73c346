"""How much of the machine the reference and the comparison may take."""

import contextlib
import resource
import sys
from collections.abc import Iterator
from functools import cache

import psutil
import torch

from workbench.cases.layouts import CannotAllocate
from workbench.core.resources import memory_limit

_THREADED_ELEMENTS = 4_000_000
_MEMORY_SHARE = 0.8  # The rest is for the candidate's process, and the template.
_THREAD_BYTES = 16 * 2**20  # A thread's stack counts toward the system's limit, though unused.


@cache
def _all_threads() -> int:
    return torch.get_num_threads()


@cache
def _this_process() -> psutil.Process:
    return psutil.Process()


def use_threads_for(elements: int) -> None:
    """Idle OpenMP threads spin, so two processes that take turns would stall each other."""
    most = _all_threads()
    if (wanted := most if elements > _THREADED_ELEMENTS else 1) != torch.get_num_threads():
        torch.set_num_threads(wanted)


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_torchs or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """An allocation past the job's limit raises CannotAllocate, and does not end the job."""
    before, limit = resource.getrlimit(resource.RLIMIT_DATA), memory_limit()
    # A GPU refuses by itself, and its driver maps much that the system would count.
    is_on_the_host = sys.platform == "linux" and not torch.cuda.is_initialized()
    if is_on_the_host and before[0] == resource.RLIM_INFINITY:
        held = _this_process().memory_info()
        room = _MEMORY_SHARE * limit - held.rss + _THREAD_BYTES * torch.get_num_threads()
        resource.setrlimit(resource.RLIMIT_DATA, (held.data + max(int(room), 0), before[1]))
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        where = "the GPU's memory"
        if not isinstance(error, torch.OutOfMemoryError):
            where = f"{limit / 2**30:.1f} GB, which WORKBENCH_MEMORY_GB sets"
        raise CannotAllocate(f"the reference runs out of memory (in {where})") from None
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
