"""Errors, cases, targets and the data of reports. Nothing here imports torch."""
