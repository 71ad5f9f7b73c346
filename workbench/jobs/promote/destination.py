"""The package that kernels are promoted into, and safe writes to it."""

import contextlib
import fcntl
import glob
import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workbench.core.errors import UsageError

# What we write. The reader, `layerops.dispatch.documents`, cannot be imported without torch.
FORMATS = {"kernel": 2, "tuning": 1}
OUR_PACKAGE = "layerops.promoted"
_HOW = (
    "publish a package of yours in its pyproject.toml, under "
    '[project.entry-points."layerops.kernels"], and install it with `pip install -e`'
)


@dataclass(frozen=True)
class Destination:
    package: str
    folder: Path

    @property
    def root(self) -> Path:
        """The folder that is on the import path."""
        return self.folder.parents[self.package.count(".")]

    @property
    def tests(self) -> Path:
        project = next((p for p in self.folder.parents if (p / "pyproject.toml").exists()), None)
        return project / "tests" / "promoted" if project else self.folder

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Against every other writer, in any process. The lock lies where git does not look."""
        (hidden := self.folder / "__pycache__").mkdir(exist_ok=True)
        with (hidden / "shipping.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:  # Closing would not do, if another thread has forked meanwhile.
                fcntl.flock(lock, fcntl.LOCK_UN)

    def documents(self, op: str, kind: str) -> dict[Path, dict[str, Any]]:
        """An op's manifests ("kernel") or tables ("tuning")."""
        paths = sorted(self.folder.glob(f"{glob.escape(op)}.*.{kind}.json"))
        return {path: read_json(path) for path in paths}


def read_json(path: Path) -> dict[str, Any]:
    """Empty, if the file does not hold a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def as_json(document: dict[str, Any]) -> bytes:
    return (json.dumps(document, indent=1) + "\n").encode()


def _folder(package: str) -> Path | None:
    """Found without importing it, which would load torch."""
    top, *rest = package.split(".")
    spec = find_spec(top)
    folders = (Path(each, *rest) for each in (spec and spec.submodule_search_locations) or ())
    return next((folder for folder in folders if folder.is_dir()), None)


def published_packages() -> list[str]:
    points = entry_points(group="layerops.kernels")
    return sorted({point.value.partition(":")[0].strip() for point in points})


def destination(into: str | None = None) -> Destination:
    """The package named; else the user's, if they publish one; else ours, in a checkout."""
    published = published_packages()
    if into is None and len(published) > 1:
        raise UsageError(f"say which package to write to: into= one of {', '.join(published)}")
    package = into or next(iter(published), OUR_PACKAGE)
    if package not in (*published, OUR_PACKAGE) or not (folder := _folder(package)):
        raise UsageError(f"production would not find kernels in {package!r}; {_HOW}")
    if {"site-packages", "dist-packages"} & set(folder.parts):
        raise UsageError(f"{package} is an installed copy, which the next install erases; {_HOW}")
    return Destination(package, folder)
