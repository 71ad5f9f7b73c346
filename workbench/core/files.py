"""Keeps stored files safe: from a write that is cut short, and from an older version of us."""

import os
import shutil
import uuid
from pathlib import Path

from workbench.core.errors import UsageError


def require_format(path: Path, stored: object, newest: int) -> None:
    if isinstance(stored, int) and stored > newest:
        raise UsageError(f"{path} needs a newer kernel-workbench; upgrade it")


def write_atomically(path: Path, content: bytes) -> None:
    """A kill leaves the old file or the new one, and never a part."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
