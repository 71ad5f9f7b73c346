"""`print` and `breakpoint()` inside a kernel. Its variables appear as NumPy arrays."""

import inspect
import pdb
from typing import Any

import numpy as np

from workbench.fakegpu.triton.launch import Launch
from workbench.fakegpu.triton.values import Value, is_float, unsigned, upcast

_MOST_PRINTING_PROGRAMS = 8


def shown(value: Value, row: int, is_unsigned: bool) -> Any:
    data = value.full()[min(row, len(value.data) - 1)]
    if value.region:
        offsets = (data - value.region.start) // value.pointee.itemsize
        return f"{value.region.name} + {offsets}"
    if is_float(data.dtype):
        return upcast(data)
    return unsigned(data) if is_unsigned and data.dtype != bool else data


def printing_rows(launch: Launch) -> list[int]:
    """The places in the running group of the programs whose `print` is shown."""
    if launch.context.debugging:
        return [0] if launch.is_watched else []
    return np.flatnonzero(launch.programs < _MOST_PRINTING_PROGRAMS).tolist()


class _Prompt(pdb.Pdb):
    """The kernel is not running as Python, so stepping is ours to do."""

    is_stepping = False

    def do_next(self, arg: str) -> bool:
        self.is_stepping = True
        return True

    def do_continue(self, arg: str) -> bool:
        return True

    do_n = do_s = do_step = do_next
    do_c = do_cont = do_q = do_quit = do_exit = do_EOF = do_continue


def stop(launch: Launch, variables: dict[str, Any]) -> bool:
    """Opens a prompt at the kernel's current line. True if the user stepped to the next."""
    code = compile("\n" * (launch.line - 1) + "__frame__()", launch.filename, "eval")
    prompt = _Prompt(nosigint=True, readrc=False)

    def interact() -> None:
        prompt.reset()
        prompt.botframe = inspect.stack(0)[1].frame
        prompt.interaction(prompt.botframe, None)

    eval(code.replace(co_name="kernel"), {"__frame__": interact, "np": np}, variables)
    return prompt.is_stepping
