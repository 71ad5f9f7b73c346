"""The word and colour of a verdict. A partial check never looks like a full one."""

from typing import NamedTuple

from workbench.core.reports.check import CheckData
from workbench.views.check_summary import STATUS_WORDS

PARTIAL = "a partial check"  # The history keeps these words, and knows such a run by them.
# Blue, vermilion, ochre and grey, each with its word too, for colour-blind readers.
COLOURS = {"passed": "#0072b2", "failed": "#c84a00", "could_not_run": "#6b6b6b"}
_PARTIAL_COLOUR = "#7d6608"


class Badge(NamedTuple):
    label: str
    colour: str


def badge(status: str, is_partial: bool = False) -> Badge:
    if status == "passed" and is_partial:
        return Badge(f"{STATUS_WORDS[status]} (partial)", _PARTIAL_COLOUR)
    return Badge(STATUS_WORDS[status], COLOURS[status])


def qualified(headline: str, check: CheckData) -> str:
    """With what the check left out, unless the headline says so already."""
    is_silent = check.passed and check.narrowed and PARTIAL not in headline
    return f"{headline} ({PARTIAL}: {check.narrowed})" if is_silent else headline
