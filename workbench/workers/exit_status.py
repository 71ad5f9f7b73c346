"""Words for how and where a process ended."""

import re
import signal

from workbench.core.tracebacks import is_users_file

_STACK_LINE = re.compile(r'^  File "(.*)", line (\d+) in (\S+)$', re.MULTILINE)


def users_place(stack: str) -> str:
    """The innermost line of the user's in a stack that faulthandler printed."""
    for filename, line, function in _STACK_LINE.findall(stack):
        if is_users_file(filename):
            return f" at {filename}, line {line}, in {function}"
    return ""


def ending(code: int | None, place: str) -> tuple[str, str]:
    """The kind of ending and a sentence about it, for a process that has stopped answering."""
    if code is None:
        return "crashed", "closed the worker's connection"
    if code >= 0:
        return "exited", f"exited the process with status {code}"
    name, meaning = signal.Signals(-code).name, str(signal.strsignal(-code)).lower()
    hint = ", as when memory runs out" if -code == signal.SIGKILL else ""
    return "crashed", f"crashed with {name} ({meaning}{hint}){place}"
