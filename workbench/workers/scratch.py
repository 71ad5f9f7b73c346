"""A worker's private folder. A worker always ends by being killed, so its parent removes it."""

import os
import secrets
import tempfile
from pathlib import Path

VARIABLE = "WORKBENCH_SCRATCH"


def new_path() -> str:
    return os.path.join(tempfile.gettempdir(), f"workbench-{secrets.token_hex(6)}")


def folder() -> Path:
    """Inside the worker. It is made on first use, since few jobs need one."""
    path = Path(os.environ[VARIABLE])
    path.mkdir(0o700, exist_ok=True)
    if path.is_symlink() or path.stat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user")
    return path
