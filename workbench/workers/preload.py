"""What the template imports ahead: our own code at once, and slow libraries once a job needs them.

Only libraries that leave the process as they found it are listed. Others, which may patch torch as
they are imported, are imported by each job that uses them.
"""

import contextlib
import importlib
import re
import sys
import warnings
from collections.abc import Iterable

from workbench.core.tracebacks import is_users_file
from workbench.workers import forks

# Not `promoted`, which is the user's, and not our Triton kernels, which ask about the device.
_OURS = r"workbench|layerops(?!.*\.(promoted|gpu)\b)"
_ON_ANY_TARGET = re.compile(rf"({_OURS}|torch|numba|triton|numpy|ml_dtypes|sympy)(\.|$)")
# It remembers whether there was a GPU when it was imported, which a fake device changes.
_ON_A_REAL_TARGET = re.compile(r"transformers(\.|$)")
# Each hashes all of its library, which takes most of a second.
_ONCE_FOR_EACH_PROCESS = (
    ("triton.runtime.cache", "triton_key"),
    ("torch._inductor.codecache", "torch_key"),
)
_MOST_NAMES = 500  # In one request.
_HEAP_BYTES = 31 * 2**20

_known: set[str] = set()


def start(names: Iterable[str]) -> None:
    """Once the template has imported our own code."""
    # Once glibc has freed a block this large, it reuses smaller ones, as in any long-lived process.
    bytes(_HEAP_BYTES)
    load(names)


def load(names: Iterable[str]) -> None:
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            with contextlib.suppress(Exception):  # Some modules are made by others, with no file.
                importlib.import_module(name)
        for module, function in _ONCE_FOR_EACH_PROCESS:
            with contextlib.suppress(Exception):  # It is not imported, or has moved.
                getattr(sys.modules[module], function)()
    _known.update(sys.modules)


def _is_installed(name: str) -> bool:
    """A checkout of one of these libraries is the user's code, which they may edit."""
    package = sys.modules.get(name.partition(".")[0])
    return not is_users_file(getattr(package, "__file__", None) or "")


def request(is_fake: bool) -> None:
    """In a worker: have the template import what this process had to, for the next one's sake."""
    if len(sys.modules) == len(_known) or not forks.requests:
        return
    new = [name for name in list(sys.modules) if name not in _known]
    _known.update(new)
    patterns = (_ON_ANY_TARGET,) if is_fake else (_ON_ANY_TARGET, _ON_A_REAL_TARGET)
    wanted = [n for n in new if any(pattern.match(n) for pattern in patterns) and _is_installed(n)]
    for at in range(0, len(wanted), _MOST_NAMES):
        with contextlib.suppress(OSError):
            forks.requests.send(" ".join(wanted[at : at + _MOST_NAMES]).encode())


def has_touched_a_gpu() -> bool:
    """In a fork: whether an import started the GPU's driver, which a fork then cannot use."""
    torch = sys.modules["torch"]
    return bool(torch.cuda._is_in_bad_fork() and torch.cuda.device_count())
