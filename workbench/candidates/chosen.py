"""One of an op's implementations, as a candidate that can be pickled."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import layerops


@dataclass
class Chosen:
    """An op's public function, with one implementation selected."""

    op: str
    name: str

    def __call__(self, *args: Any) -> Any:
        return self.through(operator.call, self, *args)

    def through(self, caller: Callable[..., Any], _: Callable[..., Any], *args: Any) -> Any:
        """The selection stays outside whatever `caller` traces."""
        with layerops.use(**{self.op: self.name}):
            return caller(getattr(layerops, self.op), *args)
