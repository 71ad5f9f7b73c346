"""Imports a package's public names on first use, so that a script loads only what it calls."""

import ast
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.core.errors import MissingExtra


def from_stub(package: str, file: str) -> tuple[Callable[[str], Any], list[str]]:
    """The package's `__getattr__` and `__all__`, from the imports in its `__init__.pyi`."""
    stub = ast.parse(Path(file).with_suffix(".pyi").read_bytes())
    imports = (node for node in stub.body if isinstance(node, ast.ImportFrom))
    modules = {alias.name: str(node.module) for node in imports for alias in node.names}

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(modules[name]), name)
        except ModuleNotFoundError as error:
            raise MissingExtra(name, error) from None

    return find, list(modules)
