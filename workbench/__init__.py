"""Write a layer kernel, and see whether it is right and whether it is fast."""

import sys

from workbench.lazy import on_first_use

# Each is imported on first use, so that a script or the command line loads no Jupyter or torch.
_HOMES = {
    "check": "checking.api",
    "debug": "checking.api",
    "CheckReport": "checking.report",
    "Case": "cases.recipe",
    "bench": "timing.api",
    "BenchReport": "timing.report",
    "e2e": "models.api",
    "ModelReport": "models.report",
    "ModelLab": "widgets.model_lab",
    "diff": "checking.diff",
    "coverage": "checking.coverage",
    "export_case": "checking.script",
    "doctor": "health",
    "tune": "timing.tuning",
    "promote": "shipping.promotion",
    "History": "history",
    "save_html": "views.page",
    "FakeDevice": "devices.declarations",
    "Lab": "widgets.lab",
    "UsageError": "errors",
    "shutdown": "workers.pool",
    "load_ipython_extension": "widgets.magic",
}
__all__ = list(_HOMES)
__getattr__ = on_first_use(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__


# In a notebook, importing the package is enough to get `%%kernel`.
if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    __getattr__("load_ipython_extension")(_shell)
