from pathlib import Path

import pytest

CORPUS = Path(__file__).parent / "corpus"


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in ("WORKBENCH_TARGET", "WORKBENCH_SEED", "WORKBENCH_MEMORY_GB"):
        monkeypatch.delenv(name, raising=False)


def corpus(file, function):
    return f"{CORPUS / file}.py:{function}"


def causes(report):
    return [cause.name for cause in report.failure.causes]
