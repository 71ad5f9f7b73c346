"""An implementation's source as a module that stands alone, to start a new kernel from."""

import inspect
import sys

from workbench.candidates.freezing import from_reach
from workbench.candidates.reach import Reach
from workbench.checking.subject import op_problem
from workbench.errors import UsageError


def implementations(op: str, *_: object) -> tuple[str, ...]:
    return op_problem(op).op.names


def source_of(request: tuple[str, str], *_: object) -> str:
    op, name = op_problem(request[0]).op, request[1]
    if name == "compiled" or not (function := op.implementation(name)):
        choices = ", ".join(each for each in op.names if each != "compiled")
        raise UsageError(f"{name!r} has no source to copy; use one of {choices}")
    if name != "reference":
        return inspect.getsource(sys.modules[function.__module__])
    reach = Reach(function.__globals__)
    reach.add_name(op.spec.name)
    return from_reach(op.spec.name, reach).source or ""
