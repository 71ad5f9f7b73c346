"""A worker's private folder. A worker always ends by being killed, so others must remove it."""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
import time
from functools import cache
from pathlib import Path

VARIABLE = "WORKBENCH_SCRATCH"
_PREFIX = "workbench-scratch-"
_NEW_SECONDS = 60  # A folder is made a moment before it is locked.


def new_path() -> str:
    return os.path.join(tempfile.gettempdir(), _PREFIX + secrets.token_hex(6))


def _remove_if_abandoned(path: Path) -> None:
    """As when a worker's parent was killed too."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        found = os.fstat(descriptor)
        if found.st_uid == os.getuid() and time.time() - found.st_mtime > _NEW_SECONDS:
            shutil.rmtree(path)


@cache
def folder() -> Path:
    """Inside the worker. It is made on first use, since few jobs need one."""
    path = Path(os.environ[VARIABLE])
    for other in path.parent.glob(f"{_PREFIX}*"):
        _remove_if_abandoned(other)
    path.mkdir(0o700)
    fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)  # Held for as long as the worker lives.
    return path
