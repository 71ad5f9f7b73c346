"""Finds and reads manifests, their sources and tuning tables. A bad one costs only itself.

They lie in `layerops.promoted`, and in each package of the entry-point group `layerops.kernels`.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any

from layerops.logs import left_out_on_error

_NEWEST_FORMATS = {"kernel": 2, "tuning": 1}
# What each must hold. `[x]` is a list of x, and `{str: x}` is a mapping from any name to x.
_SCHEMAS: dict[str, dict[Any, Any]] = {
    "kernel": {"op": str, "kernel": str, "digest": str, "device": str, "dtypes": [[str]]},
    "tuning": {
        "op": str,
        "kernel": str,
        "digest": str,
        "winners": [{"hardware": str, "dtypes": [str], "sizes": [int], "parameters": dict}],
    },
}


def require(value: Any, schema: Any, name: str = "the file") -> None:
    kind: Any = type(schema) if isinstance(schema, list | dict) else schema
    if not isinstance(value, kind):
        raise ValueError(f"{name} is missing, or has the wrong type")
    if isinstance(schema, list):
        for item in value:
            require(item, schema[0], name)
    elif isinstance(schema, dict):
        for key, inner in (dict.fromkeys(value, schema[str]) if str in schema else schema).items():
            require(value.get(key), inner, repr(key))


@cache
def folders() -> list[tuple[str, Path]]:
    """Each package's name and folder. A user's comes before ours."""
    packages = []
    for distribution in distributions():  # One by one: `entry_points()` stops at any bad one.
        with left_out_on_error("a package with unreadable entry points"):
            points = distribution.entry_points.select(group="layerops.kernels")
            packages += [point.value.partition(":")[0].strip() for point in points]
    found = []
    for package in dict.fromkeys([*packages, "layerops.promoted"]):
        with left_out_on_error(f"the entry point {package!r} of layerops.kernels"):
            if not ((spec := find_spec(package)) and spec.submodule_search_locations):
                raise ImportError("there is no such package")
            found += [(package, Path(folder)) for folder in spec.submodule_search_locations]
    return found


@dataclass(frozen=True)
class Document:
    package: str
    path: Path
    content: dict[str, Any]

    def source(self, key: str) -> Path:
        """The file of a manifest's "kernel", or of its "reference"."""
        return self.path.with_name(f"{str(self.content[key]).partition(':')[0]}.py")


def _read(path: Path, kind: str) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    require(content, {"format": int})
    if content["format"] > _NEWEST_FORMATS[kind]:
        raise ValueError("it needs a newer kernel-workbench")
    require(content, _SCHEMAS[kind])
    return content


@cache
def _every(kind: str) -> list[Document]:
    found = []
    for package, folder in folders():
        # A name with a leading dot is macOS's metadata, or an editor's lock.
        for path in sorted(folder.glob(f"[!.]*.{kind}.json")):
            with left_out_on_error(path):
                found.append(Document(package, path, _read(path, kind)))
    return found


def documents(kind: str, op: str) -> list[Document]:
    return [each for each in _every(kind) if each.content["op"] == op]


def digests_of(path: Path) -> set[str]:
    """Of its bytes and of its text, since a checkout may change its line endings."""
    content = path.read_bytes()
    return {hashlib.sha256(each).hexdigest() for each in (content, decode_source(content).encode())}


def load(package: str, address: str) -> Callable[..., Any]:
    module, _, name = address.partition(":")
    if not callable(function := getattr(import_module(f"{package}.{module}"), name)):
        raise TypeError(f"{name} is not a function")
    return function
