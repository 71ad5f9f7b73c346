"""A session's choices and results, and what the choices mean to the calls."""

from typing import Any

from traitlets import Any as Anything
from traitlets import Bool, Int, Tuple, Unicode

from workbench.candidates.op_ref import OpRef
from workbench.core import targets
from workbench.core.case import EXAMPLE, VALUES, Case, dtype_name
from workbench.core.declarations import FakeDevice
from workbench.core.errors import UsageError
from workbench.core.targets import Target
from workbench.jobs import target_choice
from workbench.widgets.runner import Runner

ALL, AUTO = "all", "default"
_MOST_TIMED_ELEMENTS = 5_000_000  # Unless a shape is asked for: an edit should be timed in seconds.


class State(Runner):
    # The choices.
    candidate = Unicode()
    target = Unicode(AUTO)
    cluster = Unicode(None, allow_none=True)
    dtype = Unicode(ALL)
    values = Unicode(ALL)
    shape = Unicode()  # As "rows=4 width=1000".
    backward = Bool(False)
    case = Anything()  # The one in the diff,
    against = Unicode()  # the candidate that it is compared with,
    output = Anything()  # and the part of it that is shown.
    window = Anything()
    # The results, beside `report`. Each is cleared as soon as it no longer describes the choices.
    grid = Tuple()
    diff = Anything()
    timing = Anything()
    # The state.
    snapshot = Anything()
    names = Tuple()
    implementations = Tuple()  # The op's own, once a worker has listed them.
    last_run = Anything()
    edits = Int()  # Counts the restarts, except those that only a change in production causes.
    is_timing_unfinished = Bool(False)  # A timing is still to come, or was cancelled.
    is_closed = Bool(False)

    def __init__(self, layer: OpRef, target: str | FakeDevice | None, **choices: Any) -> None:
        super().__init__(**choices)
        self.layer = layer
        self._device = target if isinstance(target, FakeDevice) else None
        if where := targets.parse(target):
            self.target = where.name if self._device else str(target or where.name).strip().lower()

    @property
    def options(self) -> dict[str, Any]:
        """The target, cluster and dtypes, as the calls take them."""
        is_own = self._device and self.target == f"fake:{self._device.name}"
        target = self._device if is_own else None if self.target == AUTO else self.target
        dtypes = None if self.dtype == ALL else self.dtype
        return {"target": target, "cluster": self.cluster, "dtypes": dtypes}

    def where(self) -> Target:
        """This may start a worker or reach a cluster, so it belongs in the background."""
        return target_choice.resolve(self.options["target"], self.cluster)

    @property
    def cases(self) -> list[Case] | None:
        """None for the full check. The shape may name a dtype or values that a menu leaves open."""
        if self.values == ALL and not self.shape.strip():
            return None
        case = Case.parse(f"{self.dtype} values={self.values} {self.shape}")
        for menu, chosen, written in (
            ("Dtype", self.dtype, case.dtype),
            ("Input", self.values, case.values),
        ):
            if chosen != ALL and dtype_name(chosen) != written:
                raise UsageError(f"{menu} is {chosen}, but Shape says {written}; change either")
        case = case.changed(dtype="") if case.dtype == ALL else case
        families = (*[EXAMPLE] * bool(self.layer.reference), *VALUES)
        return [case.changed(values=each) for each in families] if case.values == ALL else [case]

    def timed(self) -> dict[str, Any]:
        """The options that choose what is timed: one dtype, at the chosen shape or a few sizes."""
        ran = [result.case.dtype for result in self.grid if result.status != "skipped"]
        prefers_bfloat16 = "bfloat16" in ran and not self.layer.reference
        usual = "bfloat16" if prefers_bfloat16 else next(iter(ran), None)
        options = self.options | {"dtypes": self.options["dtypes"] or usual}
        if self.shape.strip():
            return options | {"cases": self.shape}
        return options | {"most_elements": _MOST_TIMED_ELEMENTS}
