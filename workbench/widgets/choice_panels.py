"""The panels that choose what to run, and say how it went."""

from collections.abc import Sequence
from typing import Any

from ipywidgets import HTML, Checkbox, Dropdown, Text

from workbench.core.case import DTYPES, VALUES
from workbench.core.targets import target_names
from workbench.views import html
from workbench.widgets.parts import Panel, labelled, row
from workbench.widgets.session import ALL, AUTO


class Picker(Panel):
    """The candidate, the target and the inputs."""

    def build(self) -> Sequence[Any]:
        shape = labelled(Text, "Shape", 210, placeholder="e.g. rows=4 width=1000")
        shape.continuous_update, session, targets = False, self.session, [AUTO, *target_names()]
        controls = (
            self.bound(labelled(Dropdown, "Candidate", 230), "candidate", lambda: session.names),
            self.bound(labelled(Dropdown, "Target", 160), "target", lambda: targets),
            self.bound(labelled(Dropdown, "Dtype", 130), "dtype", lambda: [ALL, *DTYPES]),
            self.bound(labelled(Dropdown, "Input", 130), "values", lambda: [ALL, *VALUES]),
            self.bound(shape, "shape"),
            self.bound(labelled(Checkbox, "Gradients", 90, indent=False), "backward"),
        )
        return [row(*controls)]


class VerdictPanel(Panel):
    """The whole report of the check."""

    def build(self) -> Sequence[Any]:
        body = HTML()

        def draw() -> None:
            report = self.session.report
            details = "" if report is None else html.check_details(report, with_ir=False)
            body.value = details and html.panel(details)

        self.on("report", draw)
        return [body]
