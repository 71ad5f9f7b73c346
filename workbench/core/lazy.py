"""Imports a package's public names on first use, so that a script loads only what it calls."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from workbench.core.errors import MissingExtra


def on_first_use(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """The package's `__getattr__`. `homes` gives each name's module."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        except ModuleNotFoundError as error:
            raise MissingExtra(name, error) from None

    return find
