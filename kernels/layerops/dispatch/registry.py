"""Every op, found from the folders under `layerops.ops`, and the calls that apply to them all."""

import difflib
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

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
# Compilers treat a size of one apart, and decide from the first larger one whether to use threads.
_BATCHES = (256, 1)


def unknown(what: str, word: str, known: Iterable[str], cutoff: float = 0.6) -> ValueError:
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    some = ", ".join([*by_lower.values()][:30])
    hint = f"did you mean {by_lower[close[0]]!r}?" if close else f"the {what}s are {some}"
    return ValueError(f"unknown {what} {word!r}; {hint}")


def find(name: str) -> Op:
    if name in OPS:
        return OPS[name]
    if name in COLLECTIVES:
        raise ValueError(f"{name} is a collective, and this needs an op that runs in one process")
    raise unknown("op", name, sorted([*OPS, *COLLECTIVES]))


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


def warm_up(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Call a model, a layer or an op once, and prepare each op that it uses for any batch size.

    What is prepared is what would run here, so call it inside your `layerops.use` block.
    """
    outer, seen = scope.current.get(), dict[Any, tuple[str, tuple[Any, ...]]]()

    def capture(name: str, *given: Any) -> Any:
        kinds = ((g.dtype, g.device, g.shape[-1]) if isinstance(g, Tensor) else g for g in given)
        seen.setdefault((name, *kinds), (name, given))
        return OPS[name].spec.reference(*given)

    with torch.no_grad():
        with scope.extended({name: partial(capture, name) for name in OPS}):
            function(*args, **kwargs)
        for name, given in seen.values():
            op, batched = OPS[name], OPS[name].spec.batched
            flat = [g.reshape(-1, g.shape[-1]) for g in given[: op.spec.rowwise]]
            given = (*flat, *given[len(flat) :])
            for size in _BATCHES:
                resized = [g.new_zeros(size, *g.shape[1:]) for g in given[:batched]]
                with scope.extended(outer.choices):
                    op.run(*resized, *given[batched:])
