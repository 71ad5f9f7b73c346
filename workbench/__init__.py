"""Write a layer kernel, and see whether it is right and whether it is fast."""

import sys

from workbench import api
from workbench.core.lazy import from_stub

# Names are imported on first use, so that a script or the command line loads no Jupyter or torch.
__getattr__, __all__ = from_stub(__name__, __file__)
api.make_lab = lambda *args, **options: __getattr__("Lab")(*args, **options)


def __dir__() -> list[str]:
    return __all__


# In a notebook, importing the package is enough to get `%%kernel`.
if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    __getattr__("load_ipython_extension")(_shell)
