"""Widgets that drive the calls and show the views. Each stands alone, or shares a `Session`."""

import importlib
from typing import Any

# Imported on first use, so that `%%kernel` alone loads no widget library.
_HOMES = {
    "Session": "session",
    "Lab": "lab",
    "ModelLab": "model_lab",
    "Picker": "choosing",
    "VerdictPanel": "choosing",
    "DiffPanel": "diff_panel",
    "TimePanel": "time_panel",
    "TunePanel": "time_panel",
    "AuthorPanel": "author_panel",
    "HistoryPanel": "history_panel",
    "ShipPanel": "ship_panel",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench.widgets' has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
