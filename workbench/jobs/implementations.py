"""The names of an op's implementations, and their source, to start a kernel from."""

import inspect
import re
from importlib import import_module
from types import ModuleType

from layerops.collectives.entry import NAME
from layerops.collectives.implementations import IMPLEMENTATIONS
from workbench.candidates.bundle import freeze_source
from workbench.candidates.dependencies import Dependencies
from workbench.core.errors import UsageError
from workbench.jobs.check.kernel_loader import op_problem


def names_of(op: str) -> tuple[str, ...]:
    return tuple(IMPLEMENTATIONS) if op == NAME else op_problem(op).op.names


def source_of(op_name: str, name: str) -> str:
    """As a standalone module."""
    if op_name == NAME:
        if name not in IMPLEMENTATIONS:
            raise UsageError(f"{name!r} has no source to copy; use one_shot or two_shot")
        module = import_module(IMPLEMENTATIONS[name].function.__module__)
        return f"{inspect.getsource(module)}\n\n{NAME} = {name}\n"
    op = op_problem(op_name).op
    if name not in (choices := [each for each in op.names if each != "compiled"]):
        raise UsageError(f"{name!r} has no source to copy; use one of {', '.join(choices)}")
    if name in op.kernels and (backend := op.kernels[name].module()):
        return _with_its_kernel(backend)
    dependencies = Dependencies(op.spec.reference.__globals__)
    dependencies.add_name(op.spec.name)
    return freeze_source(op.spec.name, dependencies).source or ""


def _with_its_kernel(module: ModuleType) -> str:
    """The norms share a kernel in another module, which the copy must hold so it can be edited."""
    source = inspect.getsource(module)
    if not (shared := re.search(r"(?m)^from (layerops\.[cg]pu\.norms) import .*\n", source)):
        return source
    return f"{inspect.getsource(import_module(shared[1]))}\n\n{source.replace(shared[0], '')}"
