"""Tells the user's code from installed code, and shows errors at the user's own lines."""

import site
import sysconfig
import traceback
from importlib.util import find_spec
from pathlib import Path


def _package_folder(name: str) -> str:
    spec = find_spec(name)
    assert spec and spec.origin
    return str(Path(spec.origin).parent)


_INSTALLED = tuple(
    f"{folder}/"
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *map(_package_folder, ("workbench", "layerops")),
    )
)


def is_users_file(filename: str) -> bool:
    return not filename.startswith((*_INSTALLED, "<frozen ", "<string>"))


def headline(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def describe(error: BaseException) -> str:
    """The error, then the frames of it that are in the user's code."""
    if isinstance(error, SyntaxError):
        where = f"{error.filename}, line {error.lineno}"
        return f"{type(error).__name__}: {error.msg} ({where})\n    {(error.text or '').strip()}"
    frames = traceback.extract_tb(error.__traceback__)
    shown = [frame for frame in frames if is_users_file(frame.filename)][-5:]
    message = str(error).strip()
    title = f"{type(error).__name__}: {message[:2000]}" if message else type(error).__name__
    return "\n".join([title, *(text.rstrip() for text in traceback.format_list(shown))])


def users_line() -> str:
    """ " at file, line 3", for the innermost of the user's frames on this stack."""
    frames = [frame for frame in traceback.extract_stack() if is_users_file(frame.filename)]
    return f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
