"""Runs the manual's examples, and follows its links.

Each page's blocks run in order, in one notebook namespace and an empty folder:

- A `python` block is a cell. If its first line is `# name.py`, it is saved as that file instead.
- Each line of an `sh` block is a command, which must succeed.
- A `text` block is what the block before it prints. Its words must match. What depends on the
  machine may differ: numbers that stand alone, and the sections "Results" and "Ran on".

An HTML comment just above a block changes that:

    <!-- not run: why -->               It is only compiled, or parsed as a command.
    <!-- not run on this page: why -->  The same for every later block; this may stand anywhere.
    <!-- not compared: why -->          Only the output's first word, its status, must match.
    <!-- needs the model -->            The page's test gets the mark `model`.
"""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from markdown_it import MarkdownIt

import workbench
from conftest import ROOT, publish_package
from workbench import cli
from workbench.candidates import cells

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKER = re.compile(r"<!-- (needs the model|(?:not run|not run on this page|not compared)(?=: \w))")


@dataclass
class Block:
    language: str
    source: str
    marker: str


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    marker = page_marker = ""
    for token in tokens(page):
        if token.type == "fence":
            yield Block(token.info, token.content, page_marker or marker)
        marker = ""
        if token.type == "html_block":
            known = MARKER.match(token.content)
            assert known, f"{page.name} has an unknown marker: {token.content}"
            marker = known[1]
        if marker == "not run on this page":
            page_marker = "not run"


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.source.splitlines())
    return [words for words in lines if words]


def stable_words(output):
    output = re.sub(r"^  (Results|Ran on) .*(\n   .*)*", r"\1", output, flags=re.MULTILINE)
    return re.sub(r"(?<![\w=.-])-?\d[\d,.]*(e[-+]\d+)?", "#", output).split()


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # The command line adds to it.
    torch.manual_seed(0)
    shell = InteractiveShell.instance()
    workbench.load_ipython_extension(shell)
    yield shell
    shell.reset()
    cells.kernels.clear()


def only_parse(block):
    if block.language == "python":
        compile(block.source, "<example>", "exec")
    elif block.language == "sh":
        for program, *arguments in commands(block):
            if program == "workbench":
                cli._parser().parse_args(arguments)


def run(block, shell):
    if block.language == "sh":
        for program, *arguments in commands(block):
            if program == "workbench":  # In this process, so that its workers are warm.
                assert cli.main(arguments) == 0, block.source
            else:
                subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True)
    elif file := re.match(r"# (\w+\.py)\n", block.source):
        Path(file[1]).write_text(block.source)
    else:
        shell.run_cell(block.source, store_history=True).raise_error()


def pages_with_examples():
    for page in PAGES:
        if markers := {block.marker for block in blocks(page)}:
            marks = [pytest.mark.model] if "needs the model" in markers else []
            yield pytest.param(page, marks=marks, id=page.stem)


@pytest.mark.external
@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_the_examples_run_and_print_what_the_page_shows(page, shell, tmp_path, capsys):
    if page.name == "shipping.md":  # It has the reader install a package to promote into.
        publish_package(tmp_path)
        sys.path.insert(0, str(tmp_path))
    printed = ""
    for block in blocks(page):
        if block.marker == "not run":
            only_parse(block)
        elif block.language in ("python", "sh"):
            run(block, shell)
            printed = capsys.readouterr().out.replace(str(tmp_path), "/home/you")
        elif block.marker == "not compared":
            assert printed.split()[0] == block.source.split()[0]
        elif block.language == "text":
            assert stable_words(printed) == stable_words(block.source), printed
        else:
            assert block.language in ("toml", "yaml", "")  # The last is a diagram.


def anchors(page):
    """As GitHub derives them from the headings."""
    titles = (text.content for tag, text in pairwise(tokens(page)) if tag.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_and_their_anchors_resolve(page):
    parts = (part for token in tokens(page) for part in token.children or ())
    addresses = filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts))
    for link in map(urlsplit, addresses):
        if not link.scheme:
            target = page.parent / link.path if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()
