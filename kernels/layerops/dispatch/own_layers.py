"""The public function of a layer that a user has promoted, and that we do not ship.

Its implementations take `(args, kwargs, named)`: the call as it was made, and by parameter name.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from layerops.dispatch import manifest_v1, scope
from layerops.dispatch.documents import Document, digests_of, documents, folders, load, require
from layerops.dispatch.entry import is_transformed, needs_dispatcher
from layerops.dispatch.implementation import Args, Implementation, dispatch
from layerops.dispatch.parameters import Parameters, is_scalar
from layerops.dispatch.promoted_kernels import NOT_COVERED, PromotedKernel, load_promoted
from layerops.dispatch.traits import call_on_copies
from layerops.logs import left_out_on_error


def _reference(name: str) -> tuple[Callable[..., Any], set[str]]:
    """With its digests. It is found by its file's name too, so that it outlives a bad manifest."""
    layers = (each for each in documents("kernel", name) if "reference" in each.content)
    named = [(each.package, each.source("reference")) for each in layers]
    usual = ((package, folder / f"{name}__reference.py") for package, folder in folders())
    for package, path in dict.fromkeys([*named, *(each for each in usual if each[1].exists())]):
        with left_out_on_error(path):
            return load(package, f"{path.stem}:{name}"), digests_of(path)
    raise AttributeError(f"layerops has no op or promoted layer {name!r}")


def _tensors(given: Args) -> list[Tensor]:
    """`tree_leaves` costs as much as a small kernel, so it is kept for what may hold more."""
    tensors = []
    for each in given:
        if isinstance(each, Tensor):
            tensors.append(each)
        elif not is_scalar(each):
            tensors += [leaf for leaf in tree_leaves(each) if isinstance(leaf, Tensor)]
    return tensors


class _LayerKernel(PromotedKernel):
    """It may name its parameters differently, so it gets each call in the checked call's form."""

    def __init__(self, document: Document, parameters: Parameters, digests: set[str]) -> None:
        manifest = document.content
        require(manifest, {"reference": str, "call": list, "works_in_place": bool})
        count, self._keywords = manifest["call"]
        require([count], [int], "'call'")
        require(self._keywords, [str], "'call'")
        super().__init__(document, parameters.positional(count), lambda args: None)
        if "reference_digest" in manifest and manifest["reference_digest"] not in digests:
            raise ValueError("it was checked against another reference; promote it again")
        self._parameters, self._required = parameters, {*self.names, *self._keywords}
        self.guards = self.guards or manifest_v1.guards(document, parameters)

    def _arguments(self, named: dict[str, Any]) -> tuple[Args, dict[str, Any]]:
        kwargs = {name: named[name] for name in self._keywords}
        for name, value in named.items():
            if name not in self._required and not self._parameters.is_default(name, value):
                kwargs[name] = value
        return tuple(map(named.__getitem__, self.names)), kwargs

    def unsupported_reason(self, call: Args) -> str | None:
        if not (named := call[2]) or not self._required <= named.keys():
            return NOT_COVERED
        args, kwargs = self._arguments(named)
        if not self.guards:
            if not all(isinstance(named[name], Tensor) for name in self._required):
                reason = "its manifest does not say which scalars were checked; promote it again"
                self.disable(ValueError(reason))
            if not kwargs.keys() <= self._required:
                return NOT_COVERED
        takes = self.takes(self._parameters.significant(named), args, kwargs)
        return None if takes else NOT_COVERED

    def run(self, call: Args) -> Any:
        args, kwargs = self._arguments(call[2])
        given = (*args, *kwargs.values())
        scope.count(self.op, self.name)
        if self.manifest["works_in_place"]:
            return self.function(*args, **self.tuning.parameters(given) | kwargs)
        return self.tuning.attempt(
            lambda tuned: call_on_copies(self.function, args, tuned | kwargs), given
        )

    def recover(self, error: Exception, call: Args, fallback: Callable[[], Any]) -> Any:
        if not self.manifest["works_in_place"]:
            return super().recover(error, call, fallback)
        self.disable(error)  # It may have written to its inputs, so nothing can run on them.
        raise error


def own_layer(name: str) -> Callable[..., Any]:
    reference, digests = _reference(name)
    parameters = Parameters(inspect.signature(reference))
    kernels = load_promoted(name, partial(_LayerKernel, parameters=parameters, digests=digests))
    default = Implementation(name, "reference", lambda args, kwargs, _: reference(*args, **kwargs))
    implementations = (*kernels, default)

    @wraps(reference)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return reference(*args, **kwargs)
        if is_transformed() or needs_dispatcher(_tensors((*args, *kwargs.values()))):
            return default.run((args, kwargs, None))
        return dispatch(implementations, (args, kwargs, parameters.bind(args, kwargs)))

    return call
