"""A site: one place in a model that calls an op, with its own choice and its own record."""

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
from layerops.dispatch.entry import general, written_out
from layerops.dispatch.op import Op

OWN = "the model's own"
Around = Callable[..., Any]  # around(site, *args) makes the call, through `site.run`.
_log = logging.getLogger("layerops")
# A compiled graph can hold a name, but not an object.
SITES: WeakValueDictionary[str, "Site"] = WeakValueDictionary()


class Site:
    """`call(*args)` is what the layer calls. `logged` is shared by the sites of one model."""

    def __init__(
        self, layer: str, op: Op, choice: scope.Choice, around: Around | None, logged: set[str]
    ) -> None:
        self.layer, self.op, self.choice, self.around = layer, op, choice, around
        self.is_plain = False  # Until the first call has been logged.
        self.shortcuts = self.gpu_shortcuts = 0
        self._logged, self._record = logged, scope.Calls()
        keys = (f"{layer} {op.spec.name} {count}" for count in itertools.count())
        self.key = next(key for key in keys if SITES.setdefault(key, self) is self)
        self._traceable, function = _entries(op)
        self.run: Callable[..., Any] = partial(function, self)
        self.call: Callable[..., Any] = self._call_around if around else self.run

    @property
    def calls(self) -> Counter[str]:
        """By implementation."""
        recorded = Counter(
            {name: count for (op, name), count in self._record.items() if op == self.op.spec.name}
        )
        return recorded + Counter(numba=self.shortcuts, triton=self.gpu_shortcuts)

    def _call_around(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self._traceable(self.key, *args)
        assert self.around
        return self.around(self, *args)

    def _run_in_general(self, *args: Any) -> Any:
        name = self.op.spec.name
        with scope.extended({} if self.choice is None else {name: self.choice}, (self._record,)):
            result = general(self.op, *args)
        if name not in self._logged:
            self._logged.add(name)
            _log.debug("%s runs as %s, first in %s", name, ", ".join(self.calls), self.layer)
        self.is_plain = self.choice is None
        return result

    def left(self, reason: str, result: Tensor) -> Tensor:
        """Records that the model's own code gave this result, and passes it on."""
        if is_dynamo_compiling():
            return _left(self.key, reason, result)
        self._record[self.op.spec.name, f"{OWN} ({reason})"] += 1
        return result


@cache
def _entries(op: Op) -> tuple[Callable[..., Any], Callable[..., Any]]:
    traceable = library.register(op.spec, lambda key, *args: SITES[key].call(*args), at_site=True)
    return traceable, written_out(op, traceable, Site._run_in_general, at_site=True)


@torch.library.custom_op("layerops::left_to_the_model", mutates_args=())
def _left(site: str, reason: str, result: Tensor) -> Tensor:
    return SITES[site].left(reason, result).clone(memory_format=torch.contiguous_format)


_left.register_fake(lambda site, reason, result: result.new_empty(result.shape))
_left.register_autograd(lambda _, incoming: (None, None, incoming))
