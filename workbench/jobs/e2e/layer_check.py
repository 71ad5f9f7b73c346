"""Holds each swapped call to the tolerance, on the inputs that the model really gives it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from layerops.dispatch.call_site import CallSite
from layerops.dispatch.traits import traits_of
from workbench.cases.layouts import same_bits
from workbench.cases.outputs import named_outputs
from workbench.core.case import dtype_name
from workbench.core.errors import KernelFault
from workbench.core.reports.model import LayerResult
from workbench.core.tracebacks import describe
from workbench.jobs.e2e.offload import Offload, dtype_of, in_dtype
from workbench.jobs.e2e.scorer import Key, Scorer
from workbench.workers.remote import Remote

# The fp64 reference is slow, so a larger call is checked on some rows, or a weight's outputs.
_MOST_ELEMENTS, _MOST_WEIGHTS = 2**20, 2**22


def spread(count: int, most: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, max(most, 1))).long()


def _sampled(site: CallSite, args: tuple[Any, ...], result: Any) -> tuple[tuple[Any, ...], Any]:
    spec = site.op.spec
    if spec.rowwise:
        rows = partial(tree_map_only, Tensor, lambda t: t.reshape(-1, t.shape[-1]))
        args, result = (*rows(args[: spec.rowwise]), *args[spec.rowwise :]), rows(result)
    if spec.name == "linear" and args[1].numel() > _MOST_WEIGHTS:
        kept = spread(len(args[1]), _MOST_WEIGHTS // args[1].shape[1])
        args, result = (
            (args[0], *tree_map_only(Tensor, lambda t: t[kept], args[1:])),
            result[:, kept],
        )
    batched = args[: spec.batched]
    largest = max((*batched, *tree_leaves(result)), key=Tensor.numel)
    if largest.numel() > _MOST_ELEMENTS:
        kept = spread(len(largest), _MOST_ELEMENTS // largest[0].numel())
        # Kernels overflow in the row with the largest value.
        wildest = max(batched, key=Tensor.numel).flatten(1).abs().amax(1).argmax()
        kept = torch.cat((kept, wildest[None])).unique()
        batched, result = tree_map_only(Tensor, lambda t: t[kept], (batched, result))
    return (*batched, *args[spec.batched :]), result


def _shapes(result: Any) -> list[str]:
    return [f"{dtype_name(t.dtype)}{list(t.shape)}" for t in named_outputs(result).values()]


class LayerCheck:
    """A site's `hook`. The model goes on with the call's own result, so that drift is real."""

    def __init__(self, offload: Offload, scorer: Remote[Scorer]) -> None:
        self.offload, self._scorer = offload, scorer
        self.results: dict[Key, LayerResult] = {}
        self.first_failing: tuple[Key, tuple[Any, ...]] | None = None  # With its arguments.

    def __call__(self, site: CallSite, *given: Any) -> Any:
        key, args = (site.layer, site.op.spec.name), self.offload.downcast(given)
        found = self.results.setdefault(key, LayerResult(*key))
        # A candidate that writes to its input must not change the reference's, or the weights.
        copies = tree_map_only(Tensor, _copy, args) if callable(site.choice) else args
        try:
            result, sent = self.offload.run(site, copies)
            fault = self._fault_of_form(site, args, sent, result) if callable(site.choice) else ""
        except (Exception, SystemExit, KernelFault) as error:
            if self.offload.channel.needs_restart:
                raise
            fault = f"it raises {describe(error)}"
        if fault:
            result = site.op.spec.reference(*args)
        elif not found.fault:
            fault = self._fault_of_values(site, found, *_sampled(site, args, result))
        found.fault = found.fault or fault
        if fault and not self.first_failing:
            self.first_failing = key, args
        return in_dtype(result, self.offload.dtype, dtype_of(given))

    def _fault_of_form(self, site: CallSite, args: tuple[Any, ...], sent: Any, result: Any) -> str:
        for name, before, after in zip(site.op.signature.parameters, args, sent):
            if isinstance(before, Tensor) and not same_bits(before, after.cpu()):
                return f"it changed its input, {name}"
        wanted = _shapes(
            site.op.spec.reference(*tree_map_only(Tensor, lambda t: t.to("meta"), args))
        )
        got = _shapes(result)
        return (
            ""
            if got == wanted
            else f"it gives {', '.join(got) or 'no tensor'}, not {', '.join(wanted)}"
        )

    def _fault_of_values(
        self, site: CallSite, found: LayerResult, args: tuple[Any, ...], result: Any
    ) -> str:
        args, outputs = tree_map_only(Tensor, Tensor.detach, (args, named_outputs(result)))
        tf32 = callable(site.choice) and traits_of(site.choice).tf32
        verdict = self._scorer.call(Scorer.judge, (found.layer, found.op), args, outputs, tf32)
        error, allowed = verdict.error, verdict.allowed
        if (
            error is not None
            and allowed
            and error / allowed >= (found.error or 0) / (found.allowed or 1)
        ):
            found.error, found.allowed = error, allowed
        return verdict.detail

    def finish(self) -> None:
        for key, fault in self._scorer.call(Scorer.biases).items():
            self.results[key].fault = self.results[key].fault or fault


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, which a kernel may get wrong."""
    if 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
