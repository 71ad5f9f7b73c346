"""Other values that a layer's scalar arguments may sensibly take, to be put to its reference."""

import contextlib
import inspect
import math
import numbers
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from layerops.dispatch.traits import forward_of
from workbench.cases.problem import Function

_EPS = 1e-3  # A float up to this is taken for one.
_LONGEST_STRING = 40
_INTEGER_LIMITS = (2.0**bits - less for bits in (3, 4, 7, 8, 15, 16, 31) for less in (0, 1))
_FLOAT_LIMITS = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float16)
# A quantiser clamps to one of these, and past it the cast is undefined.
_LIMITS = {*_INTEGER_LIMITS, *(torch.finfo(dtype).max for dtype in _FLOAT_LIMITS)}
# Words that a reference passes on to torch without naming them.
_TORCH_WORDS = {"approximate": ("none", "tanh"), "reduction": ("mean", "sum", "none")}


def as_literal(value: Any) -> Any:
    """As a case's text can hold it, or else Ellipsis."""
    if value is None or type(value) is bool:
        return value
    if type(value) is str:
        return value if len(value) <= _LONGEST_STRING else ...
    if type(value).__module__ not in ("builtins", "numpy"):
        return ...
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else ...


def _is_eps(value: float) -> bool:
    return 0 < abs(value) <= _EPS


def _floats(value: float) -> list[float]:
    """Of the same sign, and on the same side of one. No factor is a power of two."""
    size = abs(value)
    if size == 0:
        found = [0.1]
    elif _is_eps(size):
        found = [max(size / 10, min(size, 1e-6)), max(10 * size, _EPS)]
    elif size <= 1:
        found = [0.37 * size, min(2.7 * size, (1 + size) / 2)]
    else:
        found = [max(0.37 * size, 1.0), size if size in _LIMITS or size >= 1e4 else 2.7 * size]
    return [math.copysign(each, value) for each in found if each != size]


def _in_order(value: float, moved: float, others: Collection[float]) -> float:
    """Short of halfway to any other float, so that a lower bound stays below an upper one."""
    low = max((value + 0.45 * (each - value) for each in others if each < value), default=moved)
    high = min((value + 0.45 * (each - value) for each in others if each > value), default=moved)
    moved = min(moved, high) if moved > value else max(moved, low)
    digits = 2 - math.floor(math.log10(min(abs(moved - value), abs(moved)) or 1))
    return round(moved, digits)


def _integers(name: str, value: int, others: Collection[int]) -> list[int]:
    """Mostly downward, where no limit lies. A power of two stays one, and a sentinel stays."""
    if name in ("dim", "axis"):
        return [each for each in (-1, 0, 1) if each != value]
    if value < 0:
        return []
    found = [value - 1 if value % 2 else value // 2] * (value > 1) + [value + 1] * (value <= 2)
    apart = [other for other in others if other != value]
    return [e for e in found if not any(min(e, value) <= o <= max(e, value) for o in apart)]


def _admitted(annotation: Any) -> Iterator[Any]:
    """The types of a union, and the values of a `Literal`."""
    if typing.get_origin(annotation) in (typing.Union, type(int | str), typing.Literal):
        for each in typing.get_args(annotation):
            yield from _admitted(each)
    else:
        yield None if annotation is type(None) else annotation


def declared(reference: Function, name: str) -> list[Any]:
    """What its signature says that a parameter may be: its default, types and literals."""
    function, found = inspect.unwrap(forward_of(reference)), []
    with contextlib.suppress(TypeError, ValueError, KeyError):
        parameter = inspect.signature(function).parameters[name]
        found += [parameter.default] * (parameter.default is not parameter.empty)
    with contextlib.suppress(Exception):  # An annotation may name what is not there.
        found += _admitted(typing.get_type_hints(function)[name])
    return found


def words(reference: Function, name: str) -> list[str]:
    """Those that its code holds, or looks up in a global table. Most mean nothing here."""
    if sum(type(each) is str for each in set(map(as_literal, declared(reference, name)))) > 1:
        return []  # A `Literal` names them all.
    function, found = inspect.unwrap(forward_of(reference)), list(_TORCH_WORDS.get(name, ()))
    if code := getattr(function, "__code__", None):
        tables = (function.__globals__.get(each) for each in code.co_names)
        for each in (*code.co_consts, *(table for table in tables if isinstance(table, Mapping))):
            held = each if isinstance(each, tuple | frozenset | Mapping) else (each,)
            found += sorted(word for word in held if type(word) is str and word.isidentifier())
    return found


def alternatives(name: str, value: Any, others: Collection[Any], admitted: list[Any]) -> list[Any]:
    """`others` are the call's scalars, and `admitted` is what the reference has `declared`."""
    found: list[Any] = []
    if type(value) is bool:
        found = [not value]
    elif type(value) is float:
        floats = [e for e in others if type(e) is float and _is_eps(e) == _is_eps(value)]
        found = [_in_order(value, each, floats) for each in _floats(value)]
    elif type(value) is int:
        found = _integers(name, value, [each for each in others if type(each) is int])
    elif value is None:
        samples = {float: _EPS if "eps" in name else 0.7, int: 2, bool: True}
        found = [each for kind, each in samples.items() if any(a is kind for a in admitted)][:1]
    found += [each for each in map(as_literal, admitted) if each is not ...]
    return [each for each in dict.fromkeys(found) if each != value]
