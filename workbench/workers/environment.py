"""What a worker takes from its caller's process, and when a template has become out of date."""

import os
import site
import sys
import tempfile
from collections.abc import Hashable
from dataclasses import dataclass
from importlib.util import find_spec

from workbench.core.targets import Target
from workbench.workers import scratch

_OURS = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8",
    "PYTHONBREAKPOINT": "0",
    "TRITON_INTERPRET": "0",
    # Inductor's pool of compilers would hold a copy of torch for each core.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # Asking CUDA itself whether there is a GPU would leave the template unable to fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
# A library may read any other variable as it starts, so a change to one takes a new template.
_READ_AFRESH = (
    *("PYTEST_CURRENT_TEST", "COLUMNS", "LINES"),
    *("WORKBENCH_HISTORY", "WORKBENCH_MEMORY_GB", "WORKBENCH_SEED", "WORKBENCH_TARGET"),
)


def users_variables() -> dict[str, str]:
    variables = dict(os.environ)
    # torch sets this to its default as it is imported, which changes nothing.
    folder, name = os.path.split(variables.get("TORCHINDUCTOR_CACHE_DIR", ""))
    if name.startswith("torchinductor_") and folder == tempfile.gettempdir():
        del variables["TORCHINDUCTOR_CACHE_DIR"]
    return variables


def variables_for(target: Target) -> dict[str, str]:
    inherited = {n: value for n, value in users_variables().items() if n not in _READ_AFRESH}
    return inherited | _OURS | target.environment()


def _modified(path: str) -> int:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else 0


def installed_code() -> Hashable:
    """It changes when a package is installed or removed, or a built-in kernel is edited."""
    spec = find_spec("layerops")
    assert spec and spec.origin
    paths = [*site.getsitepackages(), site.getusersitepackages()]
    for folder, inner, names in os.walk(os.path.dirname(spec.origin)):
        inner[:] = [name for name in inner if name not in ("promoted", "__pycache__")]
        paths += (os.path.join(folder, name) for name in names if name.endswith(".py"))
    return tuple((path, _modified(path)) for path in paths)


def can_fork(target: Target) -> bool:
    """macOS's frameworks do not survive a fork, and we do not know other vendors' runtimes to."""
    is_known = target.is_fake or target.family in ("cpu", "cuda", "rocm")
    return sys.platform == "linux" and is_known


def working_folder() -> str | None:
    """None if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


@dataclass(frozen=True)
class Caller:
    folder: str | None
    variables: dict[str, str | None]

    @classmethod
    def here(cls) -> "Caller":
        return cls(working_folder(), {name: os.environ.get(name) for name in _READ_AFRESH})

    def imitate(self) -> None:
        os.chdir(self.folder if self.folder and os.path.isdir(self.folder) else scratch.folder())
        for name, value in self.variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
