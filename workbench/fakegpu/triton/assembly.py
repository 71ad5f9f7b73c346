"""The inline PTX that unpacks quantised weights: bit operations on 32-bit registers."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.fakegpu.triton.values import Array, unsigned


def _lop3(a: Array, b: Array, c: Array, table: Array) -> Array:
    """Bit 4a + 2b + c of the table."""
    result = np.zeros(1, np.uint32)
    for row in (row for row in range(8) if table.item() >> row & 1):
        result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


_INSTRUCTIONS: dict[str, Callable[..., Array]] = {
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "xor.b32": np.bitwise_xor,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "shr.u32": np.right_shift,
    "lop3.b32": _lop3,
}
# A declaration; and the order of launches, which here never overlap.
_NO_EFFECT = (".reg", "griddepcontrol.")


def run(
    text: str, operands: Sequence[Array], kinds: Sequence[np.dtype[Any]], pack: int
) -> list[Array]:
    """Neighbouring elements share a register. Raises NotImplementedError for what it lacks."""
    sizes = [operand.itemsize for operand in operands] + [kind.itemsize for kind in kinds]
    if any(pack * size % 4 or size > 4 for size in sizes):
        raise NotImplementedError("on registers that are not of 32 bits")
    shape = operands[0].shape if operands else (1,)
    counts = [pack * kind.itemsize // 4 for kind in kinds]
    given = [np.zeros(-(-math.prod(shape) // pack), np.uint32)] * sum(counts)
    for operand in operands:
        padded = np.pad(unsigned(operand).reshape(-1), (0, -operand.size % pack))
        given += list(padded.reshape(-1, pack).view(np.uint32).T)
    registers = {f"${at}": register for at, register in enumerate(given)}
    for statement in re.sub(r"//.*|[{}]", "", text).split(";"):
        name, *arguments = statement.replace(",", " ").split() or _NO_EFFECT
        if name.startswith(_NO_EFFECT):
            continue
        if name not in _INSTRUCTIONS:
            raise NotImplementedError(f"with {name}")
        registers[arguments[0]] = _INSTRUCTIONS[name](
            *(
                registers[each] if each in registers else np.array([int(each, 0)]).astype(np.uint32)
                for each in arguments[1:]
            )
        )
    results = (np.broadcast_to(registers[f"${at}"], given[0].shape) for at in range(sum(counts)))
    packed = [np.stack(list(itertools.islice(results, count)), 1) for count in counts]
    return [
        words.view(kind).reshape(-1)[: math.prod(shape)].reshape(shape)
        for words, kind in zip(packed, kinds)
    ]
