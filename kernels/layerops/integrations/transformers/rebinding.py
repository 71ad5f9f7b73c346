"""transformers calls rotary embedding and attention through globals of a model's module.

Rebinding those would change every model of the family, so a layer gets its own copy of the code.
"""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch.nn import Module

from layerops.integrations.transformers.probing import Left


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
            raise Left("its forward has a decorator that cannot be copied")
        forward = wrapped
    return inner.__globals__.get(name)


def with_globals(function: Any, names: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of `function`, and of the decorators around it, that sees these globals."""
    scope, closure, attributes = function.__globals__, function.__closure__, dict(vars(function))
    if wrapped := attributes.get("__wrapped__"):
        inner = attributes["__wrapped__"] = with_globals(wrapped, names)
        closure = tuple(types.CellType(inner) if _holds(c, wrapped) else c for c in closure)
    else:  # Given the module's name, Dynamo would read the module's own globals.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | dict(names)
    code = function.__code__.replace()  # Dynamo keeps its caches by code object.
    copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(attributes)
    return copy
