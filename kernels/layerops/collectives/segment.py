"""One file in memory that every rank of a group has open.

It has no name in any folder, so it goes when its last rank does, however that ends. Ranks reach it
through the first one's /proc entry, which the kernel opens to that user alone.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import secrets
import sys

import torch.distributed as dist
from torch.distributed import ProcessGroup

_MFD_CLOEXEC = 1


class Segment:
    def __init__(self, descriptor: int, rank: int) -> None:
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.memory = mmap.mmap(descriptor, 0)
        # The kernel drops this lock when the process ends, and a forked child does not inherit it.
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

    def has_left(self, rank: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def leave(self) -> None:
        self._file.close()

    __del__ = leave


def _create(length: int, name: str) -> Segment:
    # From libc, since conda's Python is built without `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, length)
    return Segment(descriptor, 0)


def _attach(path: str, name: str, rank: int) -> Segment | None:
    # On another host, or in another container, the same path is some other file.
    if name not in os.readlink(path):
        return None
    return Segment(os.open(path, os.O_RDWR), rank)


def share(group: ProcessGroup, length: int) -> Segment | None:
    """Every rank calls this, and either all get the segment or none does."""
    segment: Segment | None = None
    found: list[tuple[str, str] | None] = [None]
    if group.rank() == 0 and sys.platform == "linux":
        with contextlib.suppress(OSError):
            segment = _create(length, name := f"layerops-{secrets.token_hex(16)}")
            found = [(segment.path, name)]
    dist.broadcast_object_list(found, group=group, group_src=0)
    if found[0] and group.rank():
        with contextlib.suppress(OSError):
            segment = _attach(*found[0], group.rank())
    attached = [False] * group.size()
    dist.all_gather_object(attached, segment is not None, group)
    return segment if all(attached) else None
