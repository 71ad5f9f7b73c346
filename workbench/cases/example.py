"""A user's own layer: its cases are derived from one example call."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from layerops.dispatch.parameters import Parameters
from layerops.dispatch.traits import traits_of
from layerops.spec import ROWS, WIDTH, Dim
from workbench.cases import scalars, values
from workbench.cases.input_factory import CaseInputFactory, Inputs, Role
from workbench.cases.layouts import same_bits
from workbench.cases.plan import small_usual
from workbench.cases.problem import Arguments, Function, Problem, keywords_of, signature_of
from workbench.cases.variations import Outcome, Settings, Variations, outcome_of
from workbench.core.case import DTYPES, EXAMPLE, Case, dtype_name, setting_name
from workbench.core.errors import UsageError

_STATE = "self."
_INNER_EDGES = (1, 2, 3, 8, 17, 33, 64, 129, 1025)
_MOST_SCALARS = 4  # In one argument. More are data.


def _state_of(function: Function) -> dict[str, Tensor]:
    if not isinstance(function, Module):
        return {}
    return dict(itertools.chain(function.named_parameters(), function.named_buffers()))


def _is_wide_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1


def _positional_names(function: Function, count: int) -> list[str]:
    return Parameters(signature_of(function)).positional(count)


def _counts(shape: tuple[int, ...]) -> Iterator[int]:
    """Its sizes, its strides, and its counts of rows and elements."""
    for at, size in enumerate(shape):
        yield from (size, math.prod(shape[: at + 1]), math.prod(shape[at:]))


class ExampleProblem(Problem):
    """Equal sizes are taken for one dimension. Those of a module's weights stay as they are."""

    is_example = True
    defaults: Settings

    def __init__(
        self,
        name: str,
        key: Hashable,
        reference: Function,
        candidate: Function,
        example: Arguments,
        keywords: Mapping[str, float] | None = None,
    ) -> None:
        """`keywords` are the candidate's `keywords_of`, if `candidate` only stands for it."""
        self.name, self.reference = name, reference
        args, kwargs = example
        self._positional = _positional_names(reference, len(args))
        leaves, self._structure = tree_flatten_with_path(dict(zip(self._positional, args)) | kwargs)
        self._example = {keystr(path[:1])[2:-2] + keystr(path[1:]): leaf for path, leaf in leaves}
        self._names = list(self._example)
        given = {n: v for n, v in self._example.items() if isinstance(v, Tensor)}
        if not given:
            raise UsageError("the example must hold at least one tensor")
        _require_plain(given)

        ours, theirs = _state_of(reference), _state_of(candidate)
        # Shared weights become inputs, so that they vary, and a weight of all ones hides nothing.
        same = (t.shape == theirs[n].shape and same_bits(t, theirs[n]) for n, t in ours.items())
        self.shares_weights = bool(ours) and ours.keys() == theirs.keys() and all(same)
        self._casts_modules = bool(ours and theirs)
        self._modules: dict[tuple[int, torch.dtype, torch.device], Module] = {}
        self.key = (key, self.shares_weights, self._casts_modules)
        if self.shares_weights:
            self._example |= {_STATE + name: tensor for name, tensor in ours.items()}
        self._roles = self._find_roles(given)
        for name in self._roles:
            tensor = self._example[name].detach()
            self._example[name] = tensor if tensor.is_meta else tensor.cpu()

        self._lead = next((n for n, tensor in given.items() if _is_wide_float(tensor)), None)
        self._dtype = given[self._lead].dtype if self._lead else torch.float32
        others = DTYPES if self._lead else ()
        self.dtypes = tuple(dict.fromkeys([dtype_name(self._dtype), *others]))
        fixed = {size for tensor in (*ours.values(), *theirs.values()) for size in tensor.shape}
        literals = map(scalars.as_literal, self._example.values())
        integers = {value for value in literals if type(value) is int}
        counted = (tensor for tensor in given.values() if tensor.numel() in integers)
        fixed |= integers | {size for tensor in counted for size in tensor.shape}
        self._tied = {count for tensor in given.values() for count in _counts(tensor.shape)}
        self._find_dims(given, fixed | {0})
        self._find_scalars(kwargs, keywords_of(candidate) if keywords is None else keywords)

    def _find_scalars(self, kwargs: Mapping[str, Any], keywords: Mapping[str, float]) -> None:
        self._left_out = {
            name: default
            for name, default in Parameters(signature_of(self.reference)).defaults.items()
            if name not in (*self._positional, *kwargs) and scalars.as_literal(default) is not ...
        }
        count = len(self._positional)
        self._not_taken = {name for name in self._left_out if keywords.get(name, -1) < count}
        self._example |= self._left_out
        leaves = Counter(name.partition("[")[0] for name in self._example)
        self._scalars = {  # Each argument's name, by its name in a case.
            setting_name(name): name
            for name, value in self._example.items()
            if scalars.as_literal(value) is not ...
            and leaves[name.partition("[")[0]] <= _MOST_SCALARS
        }
        self.defaults = {n: scalars.as_literal(self._example[a]) for n, a in self._scalars.items()}

    def _find_roles(self, given: dict[str, Tensor]) -> dict[str, Role]:
        first = next((t for t in given.values() if _is_wide_float(t)), None)
        roles: dict[str, Role] = {}
        for name, tensor in self._example.items():
            if not isinstance(tensor, Tensor):
                continue
            if first is None or not _is_wide_float(tensor) or not _is_finite(tensor):
                roles[name] = "table"
            elif name not in given:
                roles[name] = "weight" if tensor.requires_grad else "table"
            else:
                flows = tensor.ndim == first.ndim and tensor.shape[:1] == first.shape[:1]
                roles[name] = "activation" if flows else "weight"
        return roles

    def _find_dims(self, given: dict[str, Tensor], fixed: set[int]) -> None:
        first = given[self._lead] if self._lead else next(iter(given.values()))
        dims: dict[str, Dim] = {}
        by_size: dict[int, str] = {}
        self._axes: dict[str, list[str | None]] = {}
        for name, tensor in sorted(given.items(), key=lambda item: item[1] is not first):
            self._axes[name] = []
            for axis, size in enumerate(tensor.shape):
                is_leading = tensor is first and axis == 0 and (tensor.ndim > 1 or len(given) == 1)
                is_last = axis == tensor.ndim - 1
                label = f"{name.replace(' ', '_')}.{axis}"
                # A size of one is usually there to broadcast, but a batch of one is still a batch.
                if is_leading and (size == 1 or size not in fixed) and size:
                    dims[label] = Dim(size, ROWS.edge_cases, is_batch=True)
                    by_size[size] = label
                elif size not in fixed and size != 1 and size not in by_size:
                    dims[label] = Dim(size, WIDTH.edge_cases if is_last else _INNER_EDGES)
                    by_size[size] = label
                broadcasts = size == 1 and (axis > 0 or tensor.ndim != first.ndim)
                self._axes[name].append(None if broadcasts else by_size.get(size))
        self.dims = dims

    @cached_property
    def _varied(self) -> tuple[dict[str, tuple[Any, ...]], list[Settings]]:
        """On first use, since it takes calls of the reference."""
        options = {name: (value,) for name, value in self.defaults.items()}
        if not (free := {n: at for n, at in self._scalars.items() if not self._is_fixed(at)}):
            return options, [self.defaults]
        tried = self._tried()
        for setting, name in free.items():
            value, admitted = self.defaults[setting], scalars.declared(self.reference, name)
            sensible = scalars.alternatives(name, value, self.defaults.values(), admitted)
            words = scalars.words(self.reference, name) if type(value) is str else []
            options[setting] = tried.choices(setting, sensible, words)
        return options, tried.combined(options)

    def _tried(self) -> Variations:
        """On a large example cut down, unless the reference rejects that."""

        def run(inputs: Inputs, changes: Settings) -> Outcome | None:
            return outcome_of(self, inputs.replaced(self._values(changes)))

        if not any(self._example[name].is_meta for name in self._roles):
            small = small_usual(self).changed(values=EXAMPLE, weights=EXAMPLE)
            for case in dict.fromkeys([small, self.example_case]):
                if (tried := Variations(self.defaults, partial(run, self.build(case)))).example:
                    return tried
        return Variations(self.defaults, lambda changes: None)

    def _is_fixed(self, name: str) -> bool:
        """An integer may be a size, a part of a shape, or the bound of a tensor of indices."""
        if type(value := scalars.as_literal(self._example[name])) is not int:
            return name in self._not_taken
        tensors = (self._example[each] for each in self._roles)
        indices = [t for t in tensors if t.dtype in (torch.int32, torch.int64) and t.numel()]
        return (
            name in self._not_taken
            or "[" in name
            or (value > 1 and value in self._tied)
            or any(not t.is_meta and value > 1 and value // 2 <= t.max() <= value for t in indices)
        )

    @property
    def options(self) -> Mapping[str, tuple[Any, ...]]:  # type: ignore[override]
        return self._varied[0]

    @property
    def variations(self) -> list[Settings]:
        return self._varied[1]

    def complete(self, partial: Case, has_values: bool = True) -> Case:
        case = super().complete(partial, has_values)
        if names := self._not_taken & self._values(dict(case.settings)).keys():
            raise UsageError(f"the candidate or its `supports` has no keyword {min(names)!r}")
        return case

    def _values(self, settings: Settings) -> dict[str, Any]:
        """The scalar arguments that differ from the example's. A NumPy scalar stays one."""
        changed = {}
        for setting, name in self._scalars.items():
            usual = self.defaults[setting]
            if type(value := settings.get(setting, usual)) is not type(usual):
                changed[name] = value
            elif value != usual:
                changed[name] = type(self._example[name])(value)
        return changed

    @property
    def example_case(self) -> Case:
        return self.usual.changed(values=EXAMPLE, weights=EXAMPLE)

    def timed(self) -> list[Case]:
        case = self.example_case.changed(dtype="")
        sizes = [
            {name: max(1, int(case[name] * times)) for name in self.batch_dims}
            for times in (0, 1, 16)
        ]
        return list(dict.fromkeys(case.changed(**each) for each in sizes))

    def _shape(self, name: str, case: Case) -> tuple[int, ...]:
        shape = self._example[name].shape
        axes = self._axes.get(name, [None] * len(shape))
        return tuple(case[axis] if axis else size for axis, size in zip(axes, shape))

    def size(self, case: Case) -> int:
        return 2 * sum(math.prod(self._shape(name, case)) for name in self._axes)

    def build(self, case: Case) -> Inputs:
        factory = CaseInputFactory(case)
        made = {name: self._tensor(name, role, factory) for name, role in self._roles.items()}
        return Inputs(self._example | made | self._values(dict(case.settings)), self._roles)

    def _tensor(self, name: str, role: Role, factory: CaseInputFactory) -> Tensor:
        source, case = self._example[name], factory.case
        shape = self._shape(name, case)
        dtype = factory.dtype if source.dtype == self._dtype else source.dtype
        if torch.get_default_device().type == "meta":
            return factory.keep(torch.empty(shape), role, dtype)
        if source.is_meta:
            raise UsageError("an example on the meta device needs the target 'meta'")
        if role == "table" or EXAMPLE in (case.values if role == "activation" else case.weights):
            return factory.keep(values.tiled(source, shape), role, dtype)
        if role == "weight":
            noise = 0.3 * torch.randn(shape, generator=factory.random)
            usual = values.tiled(source, shape).float() * noise.exp() if source.any() else noise
            return factory.keep(values.weight(case.weights, usual, factory.random), role, dtype)
        drawn = factory.draw(shape)
        is_positive = source.numel() >= 16 and bool((source > 0).all())  # As a logarithm needs.
        return factory.keep(drawn.abs() if is_positive else drawn, role, dtype)

    def arguments(self, values: Mapping[str, Any]) -> Arguments:
        named = tree_unflatten([values[name] for name in self._names], self._structure)
        for name, default in self._left_out.items():  # Or the candidate's own would go unchecked.
            value = values.get(name, default)
            if type(value) is not type(default) or value != default:
                named[name] = value
        return tuple(named.pop(name) for name in self._positional), named

    def _with_weights(self, function: Function, values: Mapping[str, Any]) -> Function:
        if not (isinstance(function, Module) and self.shares_weights):
            return self.bound(function, values)
        state = {n.removeprefix(_STATE): v for n, v in values.items() if n.startswith(_STATE)}
        return lambda *args, **kwargs: torch.func.functional_call(function, state, args, kwargs)

    def bound(self, function: Function, values: Mapping[str, Any]) -> Function:
        if not isinstance(function, Module):
            return function
        if not self.shares_weights:
            return self._module_beside(function, values[self._lead or next(iter(self._axes))])
        module = copy.deepcopy(function)
        for name, tensor in _state_of(module).items():
            tensor.data = values[_STATE + name]
        return module

    def _module_beside(self, module: Module, x: Tensor) -> Module:
        """With its own weights, where `x` is. They keep their dtype if the other side's must."""
        dtype = x.dtype if self._casts_modules and self._lead else self._dtype
        key = (id(module), dtype, x.device)
        if key not in self._modules:
            self._modules[key] = copy.deepcopy(module)._apply(
                lambda t: t.to(x.device, dtype if t.dtype == self._dtype else t.dtype)
            )
        return self._modules[key]

    def declared_writes(self, function: Function) -> tuple[str, ...]:
        renamed = dict(zip(_positional_names(function, len(self._positional)), self._positional))
        written: list[str] = []
        for declared in traits_of(function).mutates:
            ours = renamed.get(declared, declared)
            if not (found := [name for name in self._axes if name.partition("[")[0] == ours]):
                raise TypeError(f"mutates names {declared!r}, which is not a tensor argument")
            written += found
        return tuple(written)


def _is_finite(tensor: Tensor) -> bool:
    """An additive mask is not data: it holds infinities, or the dtype's lowest value."""
    return tensor.is_meta or bool((tensor.abs() < torch.finfo(tensor.dtype).max).all())


def _require_plain(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise UsageError(
                f"{name} is a sparse, nested or quantised tensor, from which no cases can be "
                "derived; pass the plain tensors that it is made of"
            )
        try:
            torch.ones(1, dtype=tensor.dtype, device="cpu")
        except RuntimeError:
            raise UsageError(
                f"{name} is {dtype_name(tensor.dtype)}, which torch cannot compute with; "
                "pass it viewed as an integer dtype"
            ) from None
