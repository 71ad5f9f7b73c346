"""Launches a Triton kernel straight on a GPU, fake or real, with no check around it.

A fake GPU patches torch and Triton for good, so each GPU gets a process of its own.
"""

import contextlib
import os
import textwrap
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache

import pytest
import torch

from forked_python import CONTEXT
from workbench.core import targets
from workbench.core.errors import CouldNotRun, KernelFault
from workbench.fakegpu.context import Context
from workbench.fakegpu.cuda import FakeCuda
from workbench.fakegpu.raised_errors import RaisedErrors

H100, A100, MI300 = "fake:cuda", "fake:cuda:sm_80", "fake:rocm"
HEAD = """\
import triton, triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def kernel({parameters}):
"""


@dataclass
class Outcome:
    """It is the fake's listener too."""

    tensors: dict = field(default_factory=dict)  # After the launch, by name.
    fault: str = ""  # Its kind.
    message: str = ""
    program: tuple | None = None
    notes: list = field(default_factory=list)
    programs: int = 0

    def note(self, text):
        self.notes.append(text)

    def on_programs(self, count):
        self.programs += count

    def on_compiled(self, kernel):
        pass


@cache
def _fake(name):
    target = targets.parse(name)
    os.environ.update(target.environment())
    return FakeCuda(Context(name, RaisedErrors(lambda _: None), None), target.chip, lambda: None)


def _launch(target, path, grid, arguments):
    outcome, running = Outcome(), contextlib.nullcontext()
    if target != "cuda":
        _fake(target).context.listener, running = outcome, _fake(target).faking()
    exec(compile(path.read_text(), path, "exec"), module := {"__name__": "kernel"})
    try:
        with running:
            placed = {n: x.to("cuda") if torch.is_tensor(x) else x for n, x in arguments.items()}
            module["kernel"][grid](**placed)
        outcome.tensors = {name: x.cpu() for name, x in placed.items() if torch.is_tensor(x)}
    except KernelFault as fault:
        outcome.fault, outcome.message, outcome.program = fault.kind, str(fault), fault.program
    except CouldNotRun as reason:
        outcome.fault, outcome.message = "not emulated", str(reason)
    return outcome


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """`launch(body, grid, **arguments)` gives the Outcome of a kernel with those parameters."""
    with contextlib.ExitStack() as stack:
        process_of = cache(lambda target: stack.enter_context(ProcessPoolExecutor(1, CONTEXT)))

        def run(body, grid=(1,), target=H100, **arguments):
            path = tmp_path_factory.mktemp("launch") / "kernel.py"
            body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
            path.write_text(HEAD.format(parameters=", ".join(arguments)) + body + "\n")
            return process_of(target).submit(_launch, target, path, grid, arguments).result(300)

        yield run
