"""What is being checked: a reference, and how to make and pass its arguments."""

import dataclasses
import inspect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from layerops.dispatch.op import Op
from layerops.dispatch.traits import forward_of, traits_of, written_positions
from layerops.spec import Dim
from workbench.cases.input_factory import CaseInputFactory, Inputs
from workbench.core.case import DTYPES, EXAMPLE, LAYOUTS, MODES, VALUES, WEIGHTS, Case
from workbench.core.errors import UsageError

Function = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_MOST_ELEMENTS, _MOST_CALLS = 2**29, 1000


class Problem(ABC):
    name: str
    key: Hashable  # Equal for problems with the same inputs and answers.
    reference: Function
    dims: Mapping[str, Dim]
    options: Mapping[str, tuple[Any, ...]] = {}
    defaults: Mapping[str, Any] = {}  # Of the options.
    dtypes: tuple[str, ...] = DTYPES
    roundings: tuple[Function, ...] = ()
    unmasked: Function | None = None
    has_free_rank = False
    is_example = False
    reference_writes: tuple[str, ...] = ()

    @abstractmethod
    def build(self, case: Case) -> Inputs: ...

    @abstractmethod
    def size(self, case: Case) -> int:
        """About how many elements the case reads and writes."""

    @abstractmethod
    def arguments(self, values: Mapping[str, Any]) -> Arguments: ...

    @abstractmethod
    def declared_writes(self, function: Function) -> tuple[str, ...]:
        """The names of the inputs that `function` says it overwrites."""

    def call(
        self, function: Function, values: Mapping[str, Any], caller: Function | None = None
    ) -> Any:
        """`caller(function, *args, **kwargs)` makes the call, if it is not to be a plain one."""
        args, kwargs = self.arguments(values)
        function = self._with_weights(function, values)
        return caller(function, *args, **kwargs) if caller else function(*args, **kwargs)

    def _with_weights(self, function: Function, values: Mapping[str, Any]) -> Function:
        return self.bound(function, values)

    def bound(self, function: Function, values: Mapping[str, Any]) -> Function:
        """`function`, ready to take just the `arguments`, with none of `call`'s overhead."""
        return function

    def allows(self, case: Case) -> bool:
        return case.rank != 1 or all(case[name] == 1 for name in self.batch_dims)

    @property
    def batch_dims(self) -> list[str]:
        return [name for name, dim in self.dims.items() if dim.is_batch]

    @property
    def usual(self) -> Case:
        sizes = {name: dim.default for name, dim in self.dims.items()}
        return Case(self.dtypes[0]).changed(**sizes, **self.defaults)

    @property
    def variations(self) -> list[dict[str, Any]]:
        """The combinations of options that are worth a case each."""
        return [dict(zip(self.options, each)) for each in itertools.product(*self.options.values())]

    @abstractmethod
    def timed(self) -> list[Case]:
        """The cases worth timing, when the user names none."""

    def spelt_out(
        self, cases: Iterable[Case], dtypes: Sequence[str], has_values: bool
    ) -> list[Case]:
        """A case that names no dtype stands for one in each."""
        return [
            self.complete(case.changed(dtype=dtype), has_values)
            for case in cases
            for dtype in ([case.dtype] if case.dtype else dtypes)
        ]

    def require_dtype(self, name: str) -> None:
        if name not in self.dtypes:
            raise UsageError(f"unknown dtype {name!r}; use one of {', '.join(self.dtypes)}")

    def complete(self, partial: Case, has_values: bool = True) -> Case:
        """A case as a user wrote it, with what it leaves out filled in."""
        usual = self.usual
        own = (EXAMPLE,) if self.is_example else ()
        for name, known in (
            ("values", VALUES + own),
            ("weights", WEIGHTS + own),
            ("layout", LAYOUTS),
            ("mode", MODES),
        ):
            if (value := getattr(partial, name)) not in known:
                raise UsageError(f"unknown {name} {value!r}; use one of {', '.join(known)}")
        if partial.calls not in range(1, _MOST_CALLS + 1):
            raise UsageError(f"calls must be from 1 to {_MOST_CALLS}")
        for name, value in partial.settings:
            if name not in dict(usual.settings):
                names = ", ".join(dict(usual.settings))
                raise UsageError(f"{self.name} has no size or option {name!r}; it has {names}")
            if dim := self.dims.get(name):
                least = 0 if dim.is_batch else dim.step
                if not isinstance(value, int) or value < least or value % dim.step:
                    raise UsageError(f"{name} must be a multiple of {dim.step}, from {least} up")
        settings = usual.changed(**dict(partial.settings)).settings
        case = dataclasses.replace(partial, settings=settings, dtype=partial.dtype or usual.dtype)
        self.require_dtype(case.dtype)
        if case.rank not in range(1, 9) or not self.allows(case):
            raise UsageError(f"{self.name} is not defined for the case {case}")
        if has_values and self.size(case) > _MOST_ELEMENTS:
            raise UsageError(
                f"the case {case} has over {_MOST_ELEMENTS:,} elements; "
                "the target 'meta' checks shapes at any size"
            )
        return case


class OpProblem(Problem):
    def __init__(self, op: Op) -> None:
        spec = self.spec = op.spec
        self.op = op
        self.name = self.key = spec.name
        self.reference, self.dims, self.options = spec.reference, spec.dims, spec.options
        self.defaults = {name: choices[0] for name, choices in spec.options.items()}
        self.roundings, self.unmasked = spec.roundings, spec.unmasked
        self.has_free_rank = spec.rowwise > 0
        self._names = list(op.signature.parameters)

    def build(self, case: Case) -> Inputs:
        factory = CaseInputFactory(case)
        values = dict(zip(self._names, self.spec.inputs(factory, **dict(case.settings))))
        return Inputs(
            values, {n: factory.role_of(v) for n, v in values.items() if isinstance(v, Tensor)}
        )

    def timed(self) -> list[Case]:
        return [Case().changed(**settings) for settings in self.spec.timed]

    def size(self, case: Case) -> int:
        cost = self.spec.cost(1, **dict(case.settings))
        return max(cost.bytes, cost.flops // 100)

    def allows(self, case: Case) -> bool:
        return super().allows(case) and self.spec.allows(**dict(case.settings))

    def arguments(self, values: Mapping[str, Any]) -> Arguments:
        return tuple(values[name] for name in self._names), {}

    def declared_writes(self, function: Function) -> tuple[str, ...]:
        return tuple(self._names[at] for at in written_positions(function, len(self._names)))


def signature_of(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(forward_of(function))
    except (TypeError, ValueError):  # A builtin.
        return None


def keywords_of(function: Function) -> dict[str, float]:
    """The keywords that it names and its `supports` takes, each with its position."""
    supports = traits_of(function).supports
    found: dict[str, float] = {}
    for at, each in enumerate((signature_of(function) or inspect.Signature()).parameters.values()):
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            found[each.name] = math.inf if each.kind is each.KEYWORD_ONLY else at
    theirs = (signature_of(supports) or inspect.Signature()).parameters if supports else None
    if theirs is None or any(each.kind is each.VAR_KEYWORD for each in theirs.values()):
        return found
    return {name: at for name, at in found.items() if name in theirs}
