"""The public function of a layer that a user has promoted, and that we do not ship."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from layerops.dispatch import scope
from layerops.dispatch.entry import is_transformed, is_watched
from layerops.dispatch.op import call_on_copies
from layerops.dispatch.shipped import promoted


def own_layer(name: str) -> Callable[..., Any]:
    if not (kernels := promoted().get(name)):
        raise AttributeError(f"layerops has no op or promoted layer {name!r}")
    reference = kernels[0].load(kernels[0].manifest["reference"])

    @wraps(reference)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return reference(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        for kernel in () if is_transformed() or is_watched(tensors) else kernels:
            # A kernel may name its parameters differently, so it gets the checked call's form.
            is_as_checked = [len(args), sorted(kwargs)] == kernel.manifest["call"]
            if is_as_checked and kernel.takes(args, kwargs):
                scope.count(name, kernel.name)
                kwargs |= kernel.parameters((*args, *kwargs.values()))
                if kernel.manifest["works_in_place"]:
                    return kernel.function(*args, **kwargs)
                return call_on_copies(kernel.function, args, kwargs)
        scope.count(name, "reference")
        return reference(*args, **kwargs)

    return call
