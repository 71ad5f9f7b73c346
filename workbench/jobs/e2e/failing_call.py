"""Packs a call at fault, so that `check` and `Lab` can start from it."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

import layerops
from layerops.dispatch.registry import OPS
from layerops.integrations.selection import LayerId
from workbench.candidates.bundle import freeze_value
from workbench.candidates.capture import PRODUCTION
from workbench.candidates.chosen import Chosen
from workbench.candidates.op_ref import OpRef
from workbench.candidates.snapshot import Snapshot
from workbench.jobs.e2e.result import FailingCall


def pack_failing_call(
    place: LayerId, args: tuple[Any, ...], candidate: Snapshot | None
) -> FailingCall:
    """As a layer of the user's own, whose example is the real call."""
    if candidate is None or candidate.implementation:
        name = candidate.name if candidate else PRODUCTION
        function = getattr(layerops, place.op) if name == PRODUCTION else Chosen(place.op, name)
        candidate = freeze_value(function, name)
    example = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), args)
    reference = freeze_value(OPS[place.op].spec.reference, place.op)
    return FailingCall(
        OpRef(place.op, reference, freeze_value((example, {}), "the example")), candidate
    )
