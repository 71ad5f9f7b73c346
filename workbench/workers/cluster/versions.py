"""What must be the same here and on a node, for a job to mean the same on both."""

import hashlib
import json
import platform
import subprocess
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from workbench.core.errors import UsageError


def _source_digest() -> str:
    """Two checkouts have one version number. Promoted kernels are the user's, and may differ."""
    digest = hashlib.sha256()
    for package in ("layerops", "workbench"):
        spec = find_spec(package)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        for path in sorted(folder.rglob("*.py")):
            parts = path.relative_to(folder).parts
            if not any(part == "promoted" or part.startswith(".") for part in parts):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _release(package: str) -> str:
    """Without its build, since a laptop has torch for the CPU."""
    try:
        return version(package).partition("+")[0]
    except PackageNotFoundError:
        return "none"


@cache
def here() -> dict[str, str]:
    return {
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "torch": _release("torch"),
        "kernel-workbench's source": _source_digest(),
    }


def of_a_worker() -> dict[str, str]:
    """Ray puts the caller's folders on an actor's path, so a worker may import other code."""
    run = subprocess.run([sys.executable, "-P", "-m", __name__], capture_output=True, text=True)
    if run.returncode:
        raise ImportError(run.stderr)
    return json.loads(run.stdout)


def require_same(theirs: dict[str, str], node: str) -> None:
    if differences := [
        f"{name} is {ours} here and {theirs.get(name)} there"
        for name, ours in here().items()
        if theirs.get(name) != ours
    ]:
        raise UsageError(f"{node} has other versions: {'; '.join(differences)}; install the same")


if __name__ == "__main__":
    print(json.dumps(here()))
