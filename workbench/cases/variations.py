"""Which other values of its scalars a user's reference allows, found by calling it."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.cases.input_factory import Inputs
from workbench.cases.layouts import same_bits, same_outputs
from workbench.cases.outputs import Outputs, named_outputs
from workbench.cases.problem import Problem

Settings = dict[str, Any]
_MOST_COMBINATIONS = 8  # Of flags, integers and strings, beside each by itself.
_NONSENSE = "no_such_choice"


@dataclass(frozen=True)
class Outcome:
    """Of one call of the reference, on the example's tensors."""

    outputs: Outputs  # With the inputs that it wrote.
    written: frozenset[str]
    is_random: bool

    @property
    def is_finite(self) -> bool:
        floats = (out for out in self.outputs.values() if out.is_floating_point())
        return all(bool(out.float().isfinite().all()) for out in floats)

    def matches(self, other: "Outcome | None") -> bool:
        return other is not None and same_outputs(self.outputs, other.outputs)


class _Unreadable:
    def _refuse(self, *_: Any) -> Any:
        raise TypeError

    __bool__ = __eq__ = __ne__ = __hash__ = _refuse


class Variations:
    """`run(changes)` gives None if the reference raises."""

    def __init__(self, usual: Settings, run: Callable[[Settings], Outcome | None]) -> None:
        self._usual, self._run = usual, run
        self.example = run({})

    def _allowed(self, changes: Settings) -> Outcome | None:
        """It must still define a result, and write to no other input."""
        example = self.example
        if not (example and (outcome := self._run(changes)) and outcome.outputs):
            return None
        if outcome.is_finite < example.is_finite or outcome.is_random > example.is_random:
            return None
        return outcome if outcome.written <= example.written else None

    def _is_unread(self, name: str) -> bool:
        """With any flag either way. It is then there for the kernel, which may rely on it."""
        flags = [{n: not v} for n, v in self._usual.items() if type(v) is bool and n != name]
        return all(
            outcome.matches(self._run(flag | {name: _Unreadable()}))
            for flag in [{}, *flags]
            if (outcome := self._allowed(flag))
        )

    def choices(self, name: str, sensible: Iterable[Any], words: Iterable[str]) -> tuple[Any, ...]:
        """The example's value first."""
        value = self._usual[name]
        if not self.example:  # It runs only on its device. Just a moved float is safe unseen.
            return value, *(
                each for each in sensible if type(each) is type(value) is float and value
            )
        if self._is_unread(name):
            return (value,)
        found = [value]
        for each in sensible:
            outcome = self._allowed({name: each})
            # An integer that changes nothing may still be a bound that the kernel relies on.
            if outcome and not (type(each) is int and outcome.matches(self.example)):
                found.append(each)
        known = [
            (word, outcome)
            for word in dict.fromkeys(words)
            if word not in found and (outcome := self._allowed({name: word}))
        ]
        # A word that only reaches the reference's `else` is no choice of its.
        otherwise = self._run({name: _NONSENSE}) if known else None
        return *found, *(word for word, outcome in known if not outcome.matches(otherwise))

    def combined(self, options: Mapping[str, tuple[Any, ...]]) -> list[Settings]:
        """Each choice by itself, then some together: all of them would be far too many."""
        alone = [{name: each} for name, choices in options.items() for each in choices[1:]]
        floats = {
            name: moved
            for name, (value, *others) in options.items()
            if type(value) is float and (moved := [e for e in others if type(e) is float])
        }
        switches = [
            each for each in alone if each.keys().isdisjoint(floats) or None in each.values()
        ]
        together = [*switches, *itertools.islice(_together(switches), _MOST_COMBINATIONS)]
        ends = [{name: pick(moved) for name, moved in floats.items()} for pick in (min, max)]
        found = [{}, *alone]
        for changes in (end | each for each in [{}, *together] for end in [{}, *ends]):
            if changes not in found and self._allowed(changes):
                found.append(changes)
        return [self._usual | changes for changes in found]


def _together(changes: list[Settings]) -> Iterator[Settings]:
    for count in range(2, len({name for each in changes for name in each}) + 1):
        for chosen in itertools.combinations(changes, count):
            if len(merged := {n: v for each in chosen for n, v in each.items()}) == count:
                yield merged


def outcome_of(problem: Problem, inputs: Inputs) -> Outcome | None:
    """On the CPU, and None if it raises."""
    copies = {name: tensor.clone() for name, tensor in inputs.tensors().items()}
    before = _state_of_generators()
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            outputs = named_outputs(problem.call(problem.reference, inputs.values | copies))
    except Exception:
        return None
    written = {n: t for n, t in copies.items() if t._version or not same_bits(t, inputs.values[n])}
    is_random = not all(map(torch.equal, before, _state_of_generators()))
    return Outcome(outputs | written, frozenset(written), is_random)


def _state_of_generators() -> list[Tensor]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpus]
