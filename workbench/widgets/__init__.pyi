# The public names. Editors read them here, and so does `__init__.py`, to import each on first use.
from workbench.widgets.author_panel import AuthorPanel as AuthorPanel
from workbench.widgets.choice_panels import Picker as Picker
from workbench.widgets.choice_panels import VerdictPanel as VerdictPanel
from workbench.widgets.diff_panel import DiffPanel as DiffPanel
from workbench.widgets.history_panel import HistoryPanel as HistoryPanel
from workbench.widgets.lab import Lab as Lab
from workbench.widgets.model_lab import ModelLab as ModelLab
from workbench.widgets.session import Session as Session
from workbench.widgets.ship_panel import ShipPanel as ShipPanel
from workbench.widgets.time_panel import TimePanel as TimePanel
from workbench.widgets.time_panel import TunePanel as TunePanel
