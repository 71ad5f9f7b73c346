"""What a diff says, in words and a table that its text and HTML forms share."""

from workbench.core.reports.check import rounded
from workbench.core.reports.diff import Diff


def headline(diff: Diff) -> str:
    if diff.problem:
        return f"No values to compare on {diff.case}:"
    if not diff.worst:
        return f"On {diff.case}, {diff.output} equals {diff.against} everywhere."
    return f"The tolerance is {diff.allowed:.3g} on {diff.case}."


def table(diff: Diff) -> list[list[str]]:
    rows = [["worst elements", "candidate", diff.against, "reference", "normalized error"]]
    for each in diff.worst:
        numbers = (f"{number:.7g}" for number in (each.value, each.expected, each.reference))
        rows.append([f"{diff.output}{each.index}", *numbers, rounded(each.error)])
    return rows if diff.worst else []
