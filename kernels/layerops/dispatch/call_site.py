"""A call site: one place in a model that calls an op, with its own choice and its own record."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from layerops.dispatch import library, scope
from layerops.dispatch.entry import generate_entry, slow_path
from layerops.dispatch.op import Op

OWN = "the model's own"
Hook = Callable[..., Any]  # hook(site, *args) makes the call, through `site.run`.
_log = logging.getLogger("layerops")
# A compiled graph can hold a name, but not an object.
SITES: WeakValueDictionary[str, "CallSite"] = WeakValueDictionary()


class CallSite:
    """`call(*args)` is what the layer calls. `logged` is shared by the sites of one model."""

    def __init__(
        self, layer: str, op: Op, choice: scope.Choice, hook: Hook | None, logged: set[str]
    ) -> None:
        self.layer, self.op, self.choice, self.hook = layer, op, choice, hook
        self.has_fast_path = False  # Until the first call has been logged.
        self.cpu_calls = self.cuda_calls = 0  # By the fast paths.
        self._logged, self._record = logged, scope.Calls()
        keys = (f"{layer} {op.name} {count}" for count in itertools.count())
        self.key = next(key for key in keys if SITES.setdefault(key, self) is self)
        self._traceable, function = _entries(op)
        self.run: Callable[..., Any] = partial(function, self)
        self.call: Callable[..., Any] = self._call_hook if hook else self.run

    @property
    def calls(self) -> Counter[str]:
        """By implementation."""
        calls = Counter({name: n for (op, name), n in self._record.items() if op == self.op.name})
        for device, count in (("cpu", self.cpu_calls), ("cuda", self.cuda_calls)):
            if count:
                calls[self.op.implementations(device)[0].name] += count
        return calls

    def _call_hook(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self._traceable(self.key, *args)
        assert self.hook
        return self.hook(self, *args)

    def _run_slow_path(self, *args: Any) -> Any:
        name = self.op.name
        with scope.extended({} if self.choice is None else {name: self.choice}, (self._record,)):
            result = slow_path(self.op, *args)
        if name not in self._logged:
            self._logged.add(name)
            _log.debug("%s runs as %s, first in %s", name, ", ".join(self.calls), self.layer)
        self.has_fast_path = self.choice is None
        return result

    def record_fallback(self, reason: str, result: Tensor) -> Tensor:
        """Records that the model's own code gave this result, and passes it on."""
        if is_dynamo_compiling():
            return _fallback(self.key, reason, result)
        self._record[self.op.name, f"{OWN} ({reason})"] += 1
        return result


@cache
def _entries(op: Op) -> tuple[Callable[..., Any], Callable[..., Any]]:
    traceable = library.register(op.spec, lambda key, *args: SITES[key].call(*args), at_site=True)
    return traceable, generate_entry(op, traceable, CallSite._run_slow_path, at_site=True)


@torch.library.custom_op("layerops::left_to_the_model", mutates_args=())
def _fallback(site: str, reason: str, result: Tensor) -> Tensor:
    return SITES[site].record_fallback(reason, result).clone(memory_format=torch.contiguous_format)


_fallback.register_fake(lambda site, reason, result: result.new_empty(result.shape))
_fallback.register_autograd(lambda _, incoming: (None, None, incoming))
