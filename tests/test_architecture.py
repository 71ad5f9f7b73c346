"""Follows the worked examples of docs/architecture.md, in a copy of the source."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import ROOT
from test_docs import blocks, commands

PAGE = ROOT / "docs" / "architecture.md"


def apply(diff, folder):
    header, *lines = diff.splitlines(keepends=True)
    path = folder / header.split()[1]
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.external
def test_an_op_a_chip_and_a_language_can_be_added_as_the_page_says(tmp_path):
    for package in ("workbench", "kernels"):
        shutil.copytree(ROOT / package, tmp_path / package)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{tmp_path / 'kernels'}"}
    for block in blocks(PAGE):
        if block.language == "python":
            path = tmp_path / block.source.split()[1]
            path.parent.mkdir(exist_ok=True)
            path.write_text(block.source)
        elif block.language == "diff":
            apply(block.source, tmp_path)
        elif block.language == "sh":
            for program, *arguments in commands(block):
                command = [Path(sys.executable).with_name(program), *arguments]
                subprocess.run(command, check=True, cwd=tmp_path, env=environment)


def test_every_file_and_folder_that_it_names_exists():
    prose = PAGE.read_text().partition("## Adding an op")[0]
    named = set(re.findall(r"\b\w+/[\w/]*(?:\.py)?", prose))
    homes = (ROOT, ROOT / "workbench", ROOT / "kernels" / "layerops")
    assert len(named) > 30
    assert [name for name in named if not any((home / name).exists() for home in homes)] == []
