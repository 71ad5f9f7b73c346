"""Holds each swapped call to the tolerance, on the inputs that the model really gives it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from layerops.dispatch.call_site import CallSite
from layerops.dispatch.traits import traits_of
from workbench.cases.layouts import AS_GIVEN, GuardedTensor
from workbench.cases.outputs import named_outputs
from workbench.core.case import Case
from workbench.core.errors import KernelFault
from workbench.core.reports.model import LayerResult
from workbench.core.tracebacks import describe
from workbench.jobs.e2e.offload import Offload, dtype_of, in_dtype
from workbench.jobs.e2e.scorer import Key, Scorer
from workbench.numerics.comparison import mismatch
from workbench.numerics.tolerance import evenly_spaced
from workbench.workers.remote import Remote

# The fp64 reference is slow, so a larger call is checked on some rows, or a weight's outputs.
_MOST_ELEMENTS, _MOST_WEIGHTS = 2**20, 2**22


def _sampled(site: CallSite, args: tuple[Any, ...], result: Any) -> tuple[tuple[Any, ...], Any]:
    spec = site.op.spec
    if spec.rowwise:
        rows = partial(tree_map_only, Tensor, lambda t: t.reshape(-1, t.shape[-1]))
        args, result = (*rows(args[: spec.rowwise]), *args[spec.rowwise :]), rows(result)
    if spec.name == "linear" and args[1].numel() > _MOST_WEIGHTS:
        kept = evenly_spaced(len(args[1]), _MOST_WEIGHTS // args[1].shape[1])
        args, result = (
            (args[0], *tree_map_only(Tensor, lambda t: t[kept], args[1:])),
            result[:, kept],
        )
    batched = args[: spec.batched]
    largest = max((*batched, *tree_leaves(result)), key=Tensor.numel)
    if largest.numel() > _MOST_ELEMENTS:
        kept = evenly_spaced(len(largest), _MOST_ELEMENTS // largest[0].numel())
        # Kernels overflow in the row with the largest value.
        wildest = max(batched, key=Tensor.numel).flatten(1).abs().amax(1).argmax()
        kept = torch.cat((kept, wildest[None])).unique()
        batched, result = tree_map_only(Tensor, lambda t: t[kept], (batched, result))
    return (*batched, *args[spec.batched :]), result


class LayerCheck:
    """A site's `hook`. The model goes on with the call's own result, so that drift is real."""

    def __init__(self, offload: Offload, scorer: Remote[Scorer]) -> None:
        self.offload, self._scorer = offload, scorer
        self.results: dict[Key, LayerResult] = {}
        self.first_failing: tuple[Key, tuple[Any, ...]] | None = None  # With its arguments.

    def __call__(self, site: CallSite, *given: Any) -> Any:
        key, args = (site.layer, site.op.spec.name), self.offload.downcast(given)
        found = self.results.setdefault(key, LayerResult(*key))
        try:
            result, fault = self._run(site, args)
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

    def _run(self, site: CallSite, args: tuple[Any, ...]) -> tuple[Any, str]:
        """The result, and what is wrong with the call apart from its values."""
        if not callable(site.choice):
            return self.offload.run(site, args), ""
        # On copies, so that a candidate which writes to its input cannot change the weights.
        named, device = dict(zip(site.op.signature.parameters, args)), self.offload.device
        guarded = {
            name: GuardedTensor(arg, AS_GIVEN, 0, device.torch_device)
            for name, arg in named.items()
            if isinstance(arg, Tensor)
        }
        named |= {name: each.tensor for name, each in guarded.items()}
        result = self.offload.run(site, tuple(named.values()))
        try:
            for name, each in guarded.items():
                each.require_intact(name)
        except KernelFault as fault:
            return result, str(fault)
        wanted = site.op.spec.reference(*tree_map_only(Tensor, lambda t: t.to("meta"), args))
        failure = mismatch(Case(), named_outputs(result), named_outputs(wanted))
        return result, failure.detail if failure else ""

    def _fault_of_values(
        self, site: CallSite, found: LayerResult, args: tuple[Any, ...], result: Any
    ) -> str:
        args, outputs = tree_map_only(Tensor, Tensor.detach, (args, named_outputs(result)))
        tf32 = callable(site.choice) and traits_of(site.choice).tf32
        verdict = self._scorer.call(Scorer.check, (found.layer, found.op), args, outputs, tf32)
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
