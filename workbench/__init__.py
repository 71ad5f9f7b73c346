"""Write a layer kernel, and see whether it is right and whether it is fast."""

import sys

from workbench import api
from workbench.core.lazy import on_first_use

# Each is imported on first use, so that a script or the command line loads no Jupyter or torch.
_HOMES = {
    "check": "api.check",
    "debug": "api.check",
    "CheckReport": "api.check",
    "Case": "core.case",
    "bench": "api.bench",
    "BenchReport": "api.bench",
    "e2e": "api.e2e",
    "ModelReport": "api.e2e",
    "ModelLab": "widgets.model_lab",
    "diff": "api.diff",
    "coverage": "api.coverage",
    "export_case": "api.export",
    "doctor": "api.doctor",
    "tune": "api.tune",
    "promote": "api.promote",
    "History": "api.history",
    "save_html": "views.page",
    "FakeDevice": "core.declarations",
    "Lab": "widgets.lab",
    "UsageError": "core.errors",
    "shutdown": "workers.pool",
    "load_ipython_extension": "widgets.magic",
}
__all__ = list(_HOMES)
__getattr__ = on_first_use(__name__, _HOMES)
api.make_lab = lambda *args, **options: __getattr__("Lab")(*args, **options)


def __dir__() -> list[str]:
    return __all__


# In a notebook, importing the package is enough to get `%%kernel`.
if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    __getattr__("load_ipython_extension")(_shell)
