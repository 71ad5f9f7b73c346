"""All the panels, on one session."""

from collections.abc import Sequence
from typing import Any

from ipywidgets import Tab

from workbench.widgets.author_panel import AuthorPanel
from workbench.widgets.choice_panels import Picker, VerdictPanel
from workbench.widgets.diff_panel import DiffPanel
from workbench.widgets.history_panel import HistoryPanel
from workbench.widgets.parts import Panel
from workbench.widgets.ship_panel import ShipPanel
from workbench.widgets.time_panel import TimePanel, TunePanel


class Lab(Panel):
    """`Lab("rms_norm")`, or `Lab(my_reference, example=(x, w))`, with an optional candidate.

    The options are `target`, `cluster`, `dtype`, `values`, `shape`, `backward`, `history`, and a
    collective's `world_size`. Later, set any of the first six on `lab.session`, which also holds
    the results; `lab.wait()` blocks and gives the verdict.
    """

    def build(self) -> Sequence[Any]:
        session = self.session
        self.picker, self.verdict = Picker(session), VerdictPanel(session)
        self.diff, self.time, self.tune = DiffPanel(session), TimePanel(session), TunePanel(session)
        self.author, self.history = AuthorPanel(session), HistoryPanel(session)
        self.ship = ShipPanel(session)
        tabs = {
            "Diff": self.diff,
            "Report": self.verdict,
            "Time": self.time,
            "Source": self.author,
            "Tune": self.tune,
            "History": self.history,
            "Ship": self.ship,
        }
        self.tabs = Tab(list(tabs.values()), titles=list(tabs))
        return [self.tabs]

    def __init__(self, op: Any, candidate: Any = None, **options: Any) -> None:
        super().__init__(op, candidate, **options)
        self.children = [self.picker, *self.children]

    def show(self, tab: str) -> None:
        self.tabs.selected_index = self.tabs.titles.index(tab.capitalize())
