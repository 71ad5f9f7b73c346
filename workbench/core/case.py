"""A case: the short description from which a worker builds the same inputs every time."""

import ast
import contextlib
import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.core.errors import UsageError

VALUES = ("normal", "tiny", "wide", "offset", "outlier", "opposed", "zeros", "nan", "real")
WEIGHTS = ("usual", "small", "signed")
LAYOUTS = (
    *("contiguous", "sliced", "transposed", "permuted", "strided", "unaligned", "broadcast"),
    *("mixed", "far_apart"),
)
TRACED_MODES, GPU_MODES = ("opcheck", "compiled", "exported"), ("stream", "graph")
MODES = ("eager", *TRACED_MODES, *GPU_MODES)
DTYPES = ("float32", "float16", "bfloat16")
EXAMPLE = "example"  # As values or weights: those of the user's own example.

_DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "half": "float16"}
_WORD = re.compile(r"""(?:'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*"|[^\s,])+""")


def dtype_name(dtype: Any) -> str:
    name = str(dtype).lower().removeprefix("torch.")
    return _DTYPE_NAMES.get(name, name)


@dataclass(frozen=True)
class Case:
    """As text: "float16 rows=3 width=577 values=wide". What is left out takes its usual value."""

    dtype: str = ""
    settings: tuple[tuple[str, Any], ...] = ()  # The op's dimensions and options.
    values: str = "normal"
    weights: str = "usual"
    layout: str = "contiguous"
    rank: int = 2  # Of an input whose leading dimensions are free.
    calls: int = 1  # With 2, the same buffers are refilled and passed again.
    mode: str = "eager"
    seed: int = 0
    config: int = 0  # Of an autotuned kernel on a fake GPU.

    def __getitem__(self, name: str) -> Any:
        return dict(self.settings)[name]

    def changed(self, **changes: Any) -> "Case":
        own = {name: changes.pop(name) for name in _DEFAULTS.keys() & changes.keys()}
        return dataclasses.replace(
            self, **own, settings=(*(dict(self.settings) | changes).items(),)
        )

    def __str__(self) -> str:
        unusual = [
            (name, getattr(self, name))
            for name, default in _DEFAULTS.items()
            if name != "dtype" and getattr(self, name) != default
        ]
        words = [f"{n}={v!r}" if isinstance(v, str) else f"{n}={v}" for n, v in self.settings]
        return " ".join([self.dtype, *words, *(f"{n}={v}" for n, v in unusual)]).strip()

    @classmethod
    def parse(cls, text: "str | Case | Mapping[str, Any]") -> "Case":
        if isinstance(text, Case):
            return text
        if isinstance(text, Mapping):
            text = " ".join(_word(name, value) for name, value in text.items())
        changes: dict[str, Any] = {}
        for word in _WORD.findall(text):
            name, equals, value = word.partition("=")
            if not equals or name == "dtype":
                changes["dtype"] = dtype_name(value or name)
            elif isinstance(_DEFAULTS.get(name), str):
                changes[name] = value.lower()
            elif (literal := _literal(value)) is not ...:
                changes[name] = literal
            else:
                others = "" if name in _DEFAULTS else ", True, False, None or a string in quotes"
                raise UsageError(f"in the case {text!r}, {name} must be a number{others}")
        return cls().changed(**changes)


_DEFAULTS = {f.name: f.default for f in dataclasses.fields(Case) if f.name != "settings"}
Cases = str | Case | Iterable[str | Case | Mapping[str, Any]] | None


def _literal(text: str) -> Any:
    """Ellipsis, if it is no scalar."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(text.capitalize() if text.isalpha() else text)
        if value is None or isinstance(value, int | float | str):
            return value
    return ...


def _word(name: str, value: Any) -> str:
    is_text = isinstance(value, str) and name not in _DEFAULTS and _literal(value) is ...
    return f"{name}={value!r}" if is_text else f"{name}={value}"


def setting_name(name: str) -> str:
    """For an argument of a user's layer, which may be called as a case's own parts are."""
    name = re.sub(r"[^\w.\[\]]", "", name)
    return f"{name}_" if name in _DEFAULTS else name


def several(given: Any) -> tuple[Any, ...]:
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    return (given,) if is_one else tuple(given)


def parse_cases(cases: Cases) -> tuple[Case, ...] | None:
    return None if cases is None else tuple(map(Case.parse, several(cases)))


def parse_dtypes(dtypes: Any) -> tuple[str, ...] | None:
    if dtypes is not None and not several(dtypes):
        raise UsageError("dtypes is empty; leave it out to use them all")
    return None if dtypes is None else tuple(map(dtype_name, several(dtypes)))
