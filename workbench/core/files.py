"""Guards stored files against a write that is cut short, or that would lose something."""

import os
import shutil
import subprocess
import uuid
from pathlib import Path

from workbench.core.errors import UsageError


def require_format(path: Path, stored: object, newest: int) -> None:
    if isinstance(stored, int) and stored > newest:
        raise UsageError(f"{path} needs a newer kernel-workbench; upgrade it")


def content_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def git(folder: Path, words: list[str], otherwise: str = "git failed") -> bytes:
    try:
        return subprocess.run(["git", *words], cwd=folder, capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise UsageError("this needs git, which is not installed") from None
    except subprocess.CalledProcessError as error:
        raise UsageError(f"{otherwise} ({error.stderr.decode(errors='replace').strip()})") from None


def is_committed(path: Path) -> bool:
    """Git holds this file exactly as it is, so replacing it loses nothing."""
    try:
        for words in (["ls-files", "--error-unmatch"], ["diff", "--quiet", "HEAD"]):
            git(path.parent, ["--literal-pathspecs", *words, "--", path.name])
    except UsageError:
        return False
    return True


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
