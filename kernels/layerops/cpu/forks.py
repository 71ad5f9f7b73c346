"""Keeps the ops usable, and on all of torch's threads, across a fork.

GNU OpenMP's threads are gone in a forked child, whose next parallel region would wait for them for
ever. So they are stopped before each fork, and each process starts its own when it next needs them.
Other OpenMP runtimes see to this themselves.
"""

import contextlib
import ctypes
import os
import signal
import threading
import warnings
from pathlib import Path

import torch

from layerops.logs import warn_once

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_PAUSE_SOFT = 1
_TIMEOUT = 0.5  # In seconds, for a call that takes microseconds unless it hangs.
_runtime = ctypes.CDLL(torch._C.__file__)
_pause = getattr(_runtime, "omp_pause_resource_all", None)
_thread = threading.local()  # Each thread has its own pool, and only the one that forks lives on.
# A fork waits for a kernel that another thread is loading, whose locks the child would never get.
load_lock = threading.RLock()
_may_be_lost = False  # The pool of this process's first thread.


def _is_first_thread() -> bool:
    return threading.get_native_id() == os.getpid()


def _stop_threads() -> None:
    can_stop = not (_may_be_lost and _is_first_thread())
    _thread.has_stopped = can_stop and _pause is not None and _pause(_PAUSE_SOFT) == 0


def _after_fork() -> None:
    global _may_be_lost
    _may_be_lost = not vars(_thread).pop("has_stopped", False)
    if _may_be_lost:
        torch.set_num_threads(1)


def _is_forked() -> bool:
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def _threads_answer() -> bool:
    """OpenMP has no way to ask, so a copy of this process tries to stop them."""
    reader, writer = os.pipe()
    with open(reader, "rb") as answer:
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child = os.fork()
            if not child:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
                    signal.setitimer(signal.ITIMER_REAL, _TIMEOUT)
                    if _pause and _pause(_PAUSE_SOFT) == 0:
                        os.write(writer, b"y")
                finally:
                    os._exit(0)
        except OSError:
            return False
        finally:
            os.close(writer)
        with contextlib.suppress(ChildProcessError):  # The program may reap its children itself.
            os.waitpid(child, 0)
        return answer.read(1) == b"y"


def prepare_for_forks() -> None:
    """Call it once, at import, which may itself come after a fork."""
    global _may_be_lost
    os.register_at_fork(
        before=load_lock.acquire,
        after_in_parent=load_lock.release,
        after_in_child=load_lock.release,
    )
    if not hasattr(_runtime, "GOMP_parallel") or hasattr(_runtime, "__kmpc_fork_call"):
        return
    _may_be_lost = _is_forked() and not (_is_first_thread() and _threads_answer())
    if _may_be_lost and _is_first_thread() and torch.get_num_threads() > 1:
        warn_once(
            "torch's threads were lost in a fork, so this process now runs on one; "
            "import layerops before the fork to keep them"
        )
        torch.set_num_threads(1)
    os.register_at_fork(before=_stop_threads, after_in_child=_after_fork)
