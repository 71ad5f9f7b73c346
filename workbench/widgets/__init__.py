"""Widgets that drive the calls and show the views. Each stands alone, or shares a `Session`."""

from workbench.core.lazy import from_stub

# Imported on first use, so that `%%kernel` alone loads no widget library.
__getattr__, __all__ = from_stub(__name__, __file__)
