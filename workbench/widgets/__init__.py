"""Widgets that drive the calls and show the views. Each stands alone, or shares a `Session`."""

from workbench.core.lazy import on_first_use

# Imported on first use, so that `%%kernel` alone loads no widget library.
_HOMES = {
    "Session": "session",
    "Lab": "lab",
    "ModelLab": "model_lab",
    "Picker": "choice_panels",
    "VerdictPanel": "choice_panels",
    "DiffPanel": "diff_panel",
    "TimePanel": "time_panel",
    "TunePanel": "time_panel",
    "AuthorPanel": "author_panel",
    "HistoryPanel": "history_panel",
    "ShipPanel": "ship_panel",
}
__all__ = list(_HOMES)
__getattr__ = on_first_use(__name__, _HOMES)
