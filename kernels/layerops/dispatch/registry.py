"""Every op, found from the folders under `layerops.ops`."""

import difflib
import importlib
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager

import layerops.ops
from layerops.dispatch import scope
from layerops.dispatch.op import Op

OPS = {
    spec.name: Op(spec, folder.name)
    for folder in pkgutil.iter_modules(layerops.ops.__path__, "layerops.ops.")
    if folder.ispkg
    for spec in importlib.import_module(f"{folder.name}.spec").SPECS
}
# Each collective adds its name, with a function that does what `Op.require` does.
COLLECTIVES: dict[str, Callable[[str], None]] = {}


def find(name: str) -> Op:
    if name in OPS:
        return OPS[name]
    if name in COLLECTIVES:
        raise ValueError(f"{name} is a collective, and this needs an op that runs in one process")
    known = sorted([*OPS, *COLLECTIVES])
    close = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the ops are {', '.join(known)}"
    raise ValueError(f"unknown op {name!r}; {hint}")


def use(**choices: scope.Choice) -> AbstractContextManager[None]:
    """Inside the block, in this thread or task, run each op by the implementation given.

    That is "reference", "compiled", "numba", "triton" or a callable; None restores the default.
    `all_reduce` has "reference", "backend", "one_shot", "two_shot" and "symmetric".
    """
    for name, choice in choices.items():
        require = COLLECTIVES.get(name) or find(name).require
        if isinstance(choice, str):
            require(choice)
        elif choice is not None and not callable(choice):
            raise TypeError(f"{name} takes an implementation's name or a callable, not {choice!r}")
    return scope.extended(choices)
