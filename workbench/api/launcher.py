"""`workbench lab`: puts the notebooks in a folder, and opens the first."""

import contextlib
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from workbench.core.errors import UsageError

FIRST = "rmsnorm.ipynb"


def copy_notebooks(folder: Path) -> list[str]:
    """The names of those that were not there yet."""
    package, copied = Path(__file__).parents[1], []
    root = package if (package / "notebooks").is_dir() else package.parent  # As in a checkout.
    for notebook in sorted(root.glob("notebooks/*.ipynb")):
        try:
            with contextlib.suppress(FileExistsError), (folder / notebook.name).open("xb") as file:
                file.write(notebook.read_bytes())
                copied.append(notebook.name)
        except OSError as error:
            raise UsageError(f"cannot write the notebooks to {folder}: {error.strerror}") from None
    return copied


def open_lab(jupyter_options: Sequence[str]) -> NoReturn:
    if not all(map(find_spec, ("jupyterlab", "anywidget", "plotly"))):
        raise UsageError("this needs the `lab` extra; `workbench doctor` shows how to add it")
    copied = copy_notebooks(Path.cwd())
    print(f"Copied {', '.join(copied)}" if copied else "The notebooks are here already", flush=True)
    # Jupyter starts its kernel as `python`, which must be this one.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    as_root = ["--allow-root"] * (os.geteuid() == 0)
    command = [sys.executable, "-P", "-m", "jupyterlab", FIRST, *as_root, *jupyter_options]
    os.execv(sys.executable, command)
