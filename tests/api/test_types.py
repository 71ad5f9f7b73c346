"""The public names are imported lazily, and still have their types in an editor."""

import re

from mypy import api

import workbench
from conftest import ROOT
from workbench import widgets


def test_mypy_knows_the_type_of_every_public_name(tmp_path, monkeypatch):
    names = [f"{each.__name__}.{name}" for each in (workbench, widgets) for name in each.__all__]
    revealed = [f"reveal_type({name})" for name in ("workbench.check('rms_norm')", *names)]
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)
    options = ["--no-site-packages", "--follow-imports=silent"]  # Reading torch takes long.
    out, _, status = api.run([*options, "-c", "\n".join(["import workbench.widgets", *revealed])])
    found = re.findall(r'Revealed type is "(.*)"', out)
    assert status == 0, out
    assert found[0] == "workbench.api.check.CheckReport"
    assert len(found) == len(revealed) and "Any" not in found
