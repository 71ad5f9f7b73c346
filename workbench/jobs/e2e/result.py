"""A whole-model comparison's data, with the call at fault."""

from dataclasses import dataclass

from workbench.candidates.op_ref import OpRef
from workbench.candidates.snapshot import Snapshot
from workbench.core.reports.model import ModelData


@dataclass(frozen=True)
class FailingCall:
    """A call at fault, as `check` and `Lab` take it."""

    layer: OpRef
    candidate: Snapshot


class ModelResult(ModelData):
    failing_call: FailingCall | None = None  # No field, so it stays out of the JSON.
