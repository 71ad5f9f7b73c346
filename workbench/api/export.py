"""`export_case`: one case as a script that needs no workbench, for `ncu` or `compute-sanitizer`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.candidates.capture import PRODUCTION, Candidate, freeze
from workbench.candidates.op_ref import OpRef
from workbench.candidates.scripts import as_a_library
from workbench.candidates.snapshot import Snapshot
from workbench.core.case import Case
from workbench.core.errors import CouldNotRun, UsageError
from workbench.jobs import target_choice
from workbench.jobs.entries import Job, save_inputs
from workbench.jobs.requests import CheckRequest
from workbench.workers import pool
from workbench.workers.protocol import WorkerLost

_MAIN = '''

def _run_case():
    """{case}"""
    import pathlib

    import torch
    from torch.utils._pytree import tree_map_only

    saved = torch.load(pathlib.Path(__file__).with_suffix(".pt"))
    layouts = iter(saved["layouts"])

    def place(values):
        strides, offset = next(layouts)
        last = offset + sum(max(size - 1, 0) * step for size, step in zip(values.shape, strides))
        memory = torch.empty(last + 1, dtype=values.dtype, device="{device}")
        tensor = memory.as_strided(values.shape, strides, offset)
        rows = slice(1) if strides[:1] == [0] else ...
        tensor[rows] = values[rows]
        return tensor

    args, kwargs = tree_map_only(torch.Tensor, place, saved["arguments"])
    print({name}(*args, **kwargs))


if __name__ == "__main__":
    _run_case()
'''
# The user's own modules travel in the .pt file, so that the two files are all that it needs.
_HELPERS = """import pathlib as _pathlib
import sys as _sys
import tempfile as _tempfile

import torch as _torch

_helpers = _tempfile.TemporaryDirectory()
for _name, _text in _torch.load(_pathlib.Path(__file__).with_suffix(".pt"))["modules"].items():
    _pathlib.Path(_helpers.name, _name).parent.mkdir(parents=True, exist_ok=True)
    _pathlib.Path(_helpers.name, _name).write_text(_text, "utf-8")
_sys.path.insert(0, _helpers.name)
__package__ = {package!r}

"""
_BY_NAME = """import layerops


def {name}(*args):
    with layerops.use({op}={choice!r}):
        return layerops.{op}(*args)
"""


def _source(layer: OpRef, snapshot: Snapshot) -> str:
    if snapshot.implementation:
        choice = None if snapshot.name == PRODUCTION else snapshot.name
        return _BY_NAME.format(name=snapshot.name, op=layer.name, choice=choice)
    if snapshot.source is None:
        raise UsageError(f"{snapshot.name} has no standalone source; put it in a cell or a file")
    futures, source = as_a_library(snapshot.source)
    helpers = _HELPERS.format(package=snapshot.package or None) if snapshot.module_paths() else ""
    return futures + helpers + source


def export_case(
    op: Candidate,
    candidate: Candidate,
    case: str | Case,
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    example: Any = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Path:
    """Write a script that calls the candidate once on this case, with its inputs in a .pt file."""
    script, data = Path(path), Path(path).with_suffix(".pt")
    if taken := [each for each in (script, data) if each.exists() or script == data]:
        raise UsageError(f"{taken[0]} is in use; choose another name, ending in .py")
    try:
        layer, snapshot = OpRef.of(op, example, kwargs), freeze(candidate)
        source = _source(layer, snapshot)
        request = CheckRequest(layer, snapshot, (Case.parse(case),))
        saved = pool.run(Job(save_inputs, target_choice.resolve(target), request))
        data.write_bytes(saved.pop("inputs"))
        script.write_text(source + _MAIN.format(**saved, name=snapshot.name), "utf-8")
    except (CouldNotRun, OSError, SyntaxError, WorkerLost) as reason:
        raise UsageError(str(reason)) from None
    return script
