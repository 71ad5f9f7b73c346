"""The fp64 reference for each case, and how near to it correct code comes."""

import contextlib
import dataclasses
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from workbench.cases.input_factory import CaseInputFactory, Inputs, Role
from workbench.cases.layouts import CannotAllocate, place_inputs, same_bits, same_outputs
from workbench.cases.outputs import Outputs
from workbench.cases.problem import Function, Problem
from workbench.core.case import Case
from workbench.core.errors import CouldNotRun, KernelFault, UsageError
from workbench.core.tracebacks import headline
from workbench.devices.device import Device
from workbench.numerics.arithmetic import (
    Float64,
    Jitter,
    SequentialSums,
    Tf32Products,
    in_float64,
    jittered,
)
from workbench.numerics.evaluation import GRADIENT, INCOMING, evaluate
from workbench.numerics.resources import is_out_of_memory, within_memory
from workbench.numerics.tolerance import Tolerance, as_rows, largest_finite

_CACHE_BYTES = 300 * 2**20
_STABLE_ELEMENTS = 4096  # With fewer, the reference's largest error is much a matter of luck.
_MOST_SEEDS = 12
_PROBES = 4
_PLAIN = (torch.Tensor, bool, int, float, str, types.NoneType, torch.dtype)


class Disk(Protocol):
    """Keeps values for a later job, whose process is a new one."""

    def put(self, key: Hashable, value: Any) -> None: ...

    def get(self, key: Hashable) -> Any: ...


class Rejected(Exception):
    """The reference does not take this case."""


@dataclass
class Expected:
    case: Case
    inputs: Inputs
    tolerances: dict[str, Tolerance]
    has_fp64_reference: bool = True
    has_alternative_references: bool = False

    @property
    def outputs(self) -> Outputs:
        """The reference's own, in the case's dtype."""
        return {name: tolerance.reference for name, tolerance in self.tolerances.items()}

    @property
    def nbytes(self) -> int:
        parts: list[Any] = [*self.inputs.tensors().values(), *self.tolerances.values()]
        return sum(part.nbytes for part in parts)


# It outlives a job: after an edit, only the candidate has to run again. No candidate runs in this
# process. A user's reference does, so then the process ends with its job, and the disk has a copy.
_cache: OrderedDict[Hashable, Expected] = OrderedDict()
_sizes: dict[Hashable, int] = {}


def objects_in(inputs: Inputs) -> dict[str, Any]:
    """The arguments that may be of a user's own class. They are the same in every case."""
    return {name: value for name, value in inputs.values.items() if type(value) not in _PLAIN}


def portable(inputs: Inputs) -> Inputs:
    return inputs.replaced(dict.fromkeys(objects_in(inputs)))


def _for_the_reference(case: Case) -> Case:
    """Without what changes only how the candidate is called."""
    layout = "broadcast" if case.layout == "broadcast" else "contiguous"
    return dataclasses.replace(case, layout=layout, calls=1, config=0, mode="eager")


class ReferenceCache:
    def __init__(
        self, problem: Problem, device: Device, backward: bool, tf32: bool, disk: Disk | None = None
    ) -> None:
        self._disk = disk if problem.is_example and device.has_values else None
        self.problem, self.device, self.backward, self.tf32 = problem, device, backward, tf32
        self._objects: dict[str, Any] | None = None

    def _key(self, case: Case) -> Hashable:
        return self.problem.key, self.backward, self.tf32, _for_the_reference(case)

    def has(self, case: Case) -> bool:
        return self._key(case) in _cache

    def of(self, case: Case) -> Expected:
        """Raises Rejected or CannotAllocate."""
        if (key := self._key(case)) not in _cache:
            case = _for_the_reference(case)
            with within_memory():
                expected = self._stored(case) or self._store(self._compute(case))
            _cache[key] = expected
            _sizes[key] = expected.nbytes if self.device.has_values else 10_000
            while len(_cache) > 1 and sum(_sizes.values()) > _CACHE_BYTES:
                del _sizes[_cache.popitem(last=False)[0]]
        _cache.move_to_end(key)
        return _cache[key]

    def _store(self, expected: Expected) -> Expected:
        if self._disk:
            self._objects = objects_in(expected.inputs)
            bare = dataclasses.replace(expected, inputs=portable(expected.inputs))
            self._disk.put(self._key(expected.case), bare)
        return expected

    def _stored(self, case: Case) -> Expected | None:
        """An earlier job's, if the reference still gives the same bits: it may read a file, say."""
        if not self._disk or not (expected := self._disk.get(self._key(case))):
            return None
        if self._objects is None:
            self._objects = objects_in(self.problem.build(case))
        expected.inputs = expected.inputs.replaced(self._objects)
        return expected if same_outputs(self.run(expected.inputs), expected.outputs) else None

    def inputs(self, case: Case) -> Inputs:
        with nullcontext() if self.device.has_values else torch.device("meta"):
            inputs = self.problem.build(case)
            if not self.backward:
                return inputs
            maker = CaseInputFactory(case.changed(values="normal", seed=~case.seed))
            incoming = {
                INCOMING + name: maker.keep(maker.draw(tuple(out.shape)), "gradient", out.dtype)
                for name, out in self.run(inputs, backward=False).items()
                if out.is_floating_point()
            }
        roles: dict[str, Role] = dict.fromkeys(incoming, "gradient")
        return Inputs(inputs.values | incoming, inputs.roles | roles)

    def run(
        self,
        inputs: Inputs,
        arithmetic: AbstractContextManager[object] | None = None,
        function: Function | None = None,
        backward: bool = True,
        layout: str | None = None,
    ) -> Outputs:
        """The reference's outputs, or `function`'s, on copies of the inputs."""
        problem = self.problem
        torch_device = self.device.reference_device
        if layout:
            inputs = place_inputs(inputs, layout, torch_device, problem.reference_writes).inputs
        else:
            copies = {name: t.to(torch_device, copy=True) for name, t in inputs.tensors().items()}
            inputs = inputs.replaced(copies)
        # A user's reference may name the device, as their kernel does.
        setting = self.device.for_reference() if problem.is_example else nullcontext()
        try:
            with setting, arithmetic or nullcontext():
                function = function or problem.reference
                outputs = evaluate(problem, function, inputs, backward=self.backward and backward)
        except (Exception, KernelFault) as error:
            if is_out_of_memory(error):
                raise
            raise Rejected(f"the reference rejects it ({headline(error)})") from error
        return {name: out if out.is_meta else out.cpu() for name, out in outputs.items()}

    def _fp64_reference(
        self,
        inputs: Inputs,
        function: Function | None = None,
        mode: Callable[[], Float64] = Float64,
    ) -> Outputs:
        upcast = inputs.replaced({name: in_float64(t) for name, t in inputs.tensors().items()})
        try:
            return self.run(upcast, mode(), function)
        except Rejected:  # It may assert its dtype. The mode then upcasts each operand by itself.
            return self.run(inputs, mode(), function)

    def _compute(self, case: Case) -> Expected:
        return self.for_inputs(case, self.inputs(case))

    def for_inputs(self, case: Case, inputs: Inputs) -> Expected:
        reference = self.run(inputs)
        if not self.device.has_values:
            return Expected(case, inputs, {n: Tolerance(out, out) for n, out in reference.items()})
        fp64, free = reference, {}
        with contextlib.suppress(Rejected):
            found = self._fp64_reference(inputs)
            if _shapes(found) == _shapes(reference):
                fp64 = found
                free = self._optional_nans(inputs, fp64) if case.values == "nan" else {}
        tolerances = {n: Tolerance.of(out, fp64[n], free.get(n)) for n, out in reference.items()}
        if fp64 is reference:
            for tolerance in tolerances.values():
                tolerance.error = 0.5  # Its own last rounding, at the least.
        return Expected(case, inputs, tolerances, fp64 is not reference)

    def _optional_nans(self, inputs: Inputs, fp64: Outputs) -> Outputs:
        """Where a NaN arrives only through a masked position, so a kernel may never read it."""

        def with_nan_as(value: float) -> Outputs:
            with_nans = [name for name, role in inputs.roles.items() if role == "activation"]
            return self._fp64_reference(
                inputs.replaced({n: inputs.values[n].nan_to_num(value) for n in with_nans})
            )

        one, other = with_nan_as(37), with_nan_as(-41)
        unmasked = (
            self._fp64_reference(inputs, self.problem.unmasked) if self.problem.unmasked else fp64
        )
        if not _shapes(one) == _shapes(other) == _shapes(fp64):
            return {}
        return {n: (one[n] == other[n]) & (fp64[n].isnan() | unmasked[n].isnan()) for n in fp64}

    def in_tf32(self, expected: Expected) -> Outputs:
        return self.run(expected.inputs, Tf32Products())

    def try_alternative_references(self, expected: Expected) -> None:
        """Widen each limit to what other correct ways of computing this case would need."""
        if not expected.has_alternative_references:
            with within_memory():
                self._widen(expected)
            expected.has_alternative_references = True
            if _cache.get(self._key(expected.case)) is expected:
                self._store(expected)

    def _widen(self, expected: Expected) -> None:
        for outputs, is_margin_due in self._alternative_references(expected):
            for name, tolerance in expected.tolerances.items():
                if name not in outputs or outputs[name].shape != tolerance.reference.shape:
                    continue
                if tolerance.scale is None:
                    tolerance.alternatives += [as_rows(outputs[name])] * is_margin_due
                    continue
                errors = tolerance.errors(outputs[name]).nan_to_num(0, 0, 0)
                error = largest_finite(errors)
                limit = tolerance.limit_for(error) if is_margin_due else 2 * error + tolerance.limit
                tolerance.wider_limit = max(tolerance.wider_limit, limit)
                if is_margin_due:
                    tolerance.wider_bias = max(tolerance.wider_bias, abs(errors.mean().item()))

        fewest = min(tolerance.reference.numel() for tolerance in expected.tolerances.values())
        for step in range(min(_MOST_SEEDS, _STABLE_ELEMENTS // max(fewest, 1))):
            with contextlib.suppress(Rejected):
                other = self._compute(expected.case.changed(seed=expected.case.seed + 1000 + step))
                for name in expected.tolerances.keys() & other.tolerances.keys():
                    if (tolerance := expected.tolerances[name]).scale is not None:  # A float.
                        tolerance.wider_limit = max(
                            tolerance.wider_limit, other.tolerances[name].limit
                        )

    def _alternative_references(self, expected: Expected) -> Iterator[tuple[Outputs, bool]]:
        """Other correct results, and whether the tolerance's margin is added to their error."""
        inputs = expected.inputs
        random = torch.Generator().manual_seed(expected.case.seed)

        def nudged(
            inputs_by: float, steps_by: float = 0, function: Function | None = None
        ) -> Outputs:
            data = [name for name, role in inputs.roles.items() if role != "table"]
            moved = {
                name: jittered(inputs.values[name].double(), inputs_by, random) for name in data
            }
            return self._fp64_reference(
                inputs.replaced(moved), function, partial(Jitter, steps_by, random)
            )

        with contextlib.suppress(Rejected):
            for function in self.problem.roundings:
                yield self.run(inputs, function=function), True
            if self.tf32:
                yield self.in_tf32(expected), True
            yield self.run(inputs, SequentialSums()), True
        if not expected.has_fp64_reference:
            return
        has_integers = any(tolerance.scale is None for tolerance in expected.tolerances.values())
        size = 2**-22 if has_integers else 2**-24
        eps = torch.finfo(getattr(torch, expected.case.dtype)).eps
        with contextlib.suppress(Rejected):
            # How much the case magnifies a float32 rounding; for integers, which lie on a tie.
            for _ in range(4 * _PROBES if has_integers else _PROBES):
                yield nudged(size, size), True
                # A backward pass may recompute what the forward pass had, with other roundings.
                for function in self.problem.roundings if self.backward else ():
                    found = nudged(size, size, function)
                    yield {n: each for n, each in found.items() if n.startswith(GRADIENT)}, True
            # A user's layer names no other roundings, so allow for one more in its own dtype.
            for _ in range(_PROBES if self.problem.is_example and eps > 1e-4 else 0):
                yield nudged(eps / 2), False


def _shapes(outputs: Outputs) -> dict[str, torch.Size]:
    return {name: output.shape for name, output in outputs.items()}


def study_reference(problem: Problem, device: Device, case: Case) -> None:
    """Runs a user's reference on their example: it must work and repeat, and may write in place."""
    references = ReferenceCache(problem, device, backward=False, tf32=False)
    inputs = references.inputs(case)
    problem.reference_writes = tuple(inputs.roles)  # So that all come back, to be compared.
    try:
        with within_memory():
            first, again = references.run(inputs), references.run(inputs)
    except CannotAllocate as reason:
        raise CouldNotRun(f"on the example, {reason}") from None
    except Rejected as rejection:
        raise UsageError(f"the example does not work: {rejection}") from None
    after = {name: first.pop(f"{name} after the call") for name in inputs.roles}
    if not device.has_values:
        problem.reference_writes = problem.declared_writes(problem.reference)
        return
    problem.reference_writes = tuple(n for n in after if not same_bits(after[n], inputs.values[n]))
    if not (first or problem.reference_writes):
        raise UsageError("the reference neither returns a tensor nor writes to an argument")
    for name, output in first.items():
        if not torch.allclose(output.double(), again[name].double(), 1e-2, 1e-5, equal_nan=True):
            raise CouldNotRun(
                "the reference gives other results on each call, so it defines nothing; "
                "if it is a module with dropout, call its .eval()"
            )
