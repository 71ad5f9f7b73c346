"""transformers calls rotary embedding and attention through globals of a model's module.

Rebinding those would change every model of the family, so a layer gets its own copy of the code.
"""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch.nn import Module

from layerops.dispatch.inductor import copy_function
from layerops.integrations.transformers.probes import NotPatchable


def _holds(cell: types.CellType, value: Any) -> bool:
    return cell != types.CellType() and cell.cell_contents is value


def global_of(module: Module, name: str) -> Any:
    """The global of this name, if the layer's forward uses it."""
    forward = type(module).forward
    inner = inspect.unwrap(forward)
    if not inspect.isfunction(inner) or name not in inner.__code__.co_names:
        return None
    while forward is not inner:
        wrapped = forward.__wrapped__  # type: ignore[attr-defined]
        if not any(_holds(cell, wrapped) for cell in getattr(forward, "__closure__", None) or ()):
            raise NotPatchable("its forward has a decorator that cannot be copied")
        forward = wrapped
    return inner.__globals__.get(name)


def with_globals(function: Any, names: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of `function`, and of the decorators around it, that sees these globals."""
    attributes = dict(vars(function))
    if wrapped := attributes.get("__wrapped__"):
        inner = attributes["__wrapped__"] = with_globals(wrapped, names)
        cells = (types.CellType(inner) if _holds(c, wrapped) else c for c in function.__closure__)
        copy = copy_function(function, closure=tuple(cells))
    else:  # Given the module's name, Dynamo would read the module's own globals.
        own = {name: value for name, value in function.__globals__.items() if name != "__name__"}
        copy = copy_function(function, own | dict(names))
    copy.__name__ = function.__name__
    vars(copy).update(attributes)
    return copy
