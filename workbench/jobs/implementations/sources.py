"""An implementation's source as a module that stands alone, to start a new kernel from."""

import inspect
import re
from importlib import import_module
from types import ModuleType

from layerops.collectives.entry import NAME
from layerops.collectives.implementations import IMPLEMENTATIONS
from layerops.dispatch.registry import OPS
from workbench.candidates.capture import from_dependencies
from workbench.candidates.dependencies import Dependencies
from workbench.core.errors import UsageError
from workbench.jobs.check.kernel_loader import op_problem


def implementations_of(ops: tuple[str, ...] | None) -> dict[str, tuple[str, ...]]:
    return {
        op: tuple(IMPLEMENTATIONS) if op == NAME else op_problem(op).op.names for op in ops or OPS
    }


def source_of(request: tuple[str, str]) -> str:
    if request[0] == NAME:
        if request[1] not in IMPLEMENTATIONS:
            raise UsageError(f"{request[1]!r} has no source to copy; use one_shot or two_shot")
        module = import_module(IMPLEMENTATIONS[request[1]].function.__module__)
        return f"{inspect.getsource(module)}\n\n{NAME} = {request[1]}\n"
    op, name = op_problem(request[0]).op, request[1]
    if name == "compiled" or name not in op.names:
        choices = ", ".join(each for each in op.names if each != "compiled")
        raise UsageError(f"{name!r} has no source to copy; use one of {choices}")
    if name in op.kernels and (backend := op.kernels[name].module()):
        return _with_its_kernel(backend)
    dependencies = Dependencies(op.spec.reference.__globals__)
    dependencies.add_name(op.spec.name)
    return from_dependencies(op.spec.name, dependencies).source or ""


def _with_its_kernel(module: ModuleType) -> str:
    """The norms keep their one kernel in a module apart, which the copy must hold to be edited."""
    source = inspect.getsource(module)
    if not (
        shared := re.search(r"^from (layerops\.[cg]pu\.norms) import .*\n", source, re.MULTILINE)
    ):
        return source
    return f"{inspect.getsource(import_module(shared[1]))}\n\n{source.replace(shared[0], '')}"
