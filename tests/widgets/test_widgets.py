"""The widgets, scripted. `test_lab_tabs.py` drives them in a browser."""

import json
import math
import shutil
import sqlite3
import subprocess
import sys
import time

import pytest
import torch

import workbench
from conftest import CORRECT, ROOT, corpus
from workbench import widgets
from workbench.candidates.capture import freeze
from workbench.views import figures

FEW = {"target": "cpu", "dtype": "float32", "values": "normal"}


def correct(x):
    return x * torch.sigmoid(1.702 * x)


def hangs(x):
    time.sleep(1000)


def eventually(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


@pytest.fixture
def file(tmp_path, monkeypatch):
    (folder := tmp_path / "mes noyaux é").mkdir()
    monkeypatch.chdir(folder)
    (folder / "sibling.py").write_text("SLOPE = 1.702\n")
    (path := folder / "kernel.py").write_bytes(("\ufeff" + CORRECT).replace("\n", "\r\n").encode())
    return path


def test_saving_a_file_or_its_sibling_checks_again(file):
    panel = widgets.AuthorPanel("quick_gelu", "kernel.py:mine", **FEW)
    status = lambda: getattr(panel.session.report, "status", None)  # noqa: E731
    assert panel.wait()
    file.with_name("sibling.py").write_text("SLOPE = 2\n")
    eventually(lambda: status() == "failed")
    file.unlink()
    eventually(lambda: status() == "could_not_run")
    file.write_text(CORRECT.replace("SLOPE * x", "1.702 * x"))
    eventually(lambda: status() == "passed")
    panel.close()


def test_the_editor_never_overwrites_a_change_made_elsewhere(file):
    panel = widgets.AuthorPanel("quick_gelu", "kernel.py:mine", **FEW)
    panel.editor.value += "# Typed here.\n"
    file.write_text(elsewhere := CORRECT + "# Typed elsewhere.\n")
    eventually(lambda: panel.session.snapshot.source == elsewhere)
    with pytest.raises(workbench.UsageError, match="has changed"):
        panel.save()
    assert file.read_text() == elsewhere and "Typed here" in panel.editor.value
    panel.close()


@pytest.mark.parametrize(
    ("name", "target"), [("reference", "cpu"), ("numba", "cpu"), ("triton", "fake:cuda")]
)
def test_a_copy_of_an_implementation_passes(file, name, target):
    panel = widgets.AuthorPanel("rms_norm", **FEW | {"target": target})
    assert panel.start_from(name) != panel.start_from(name)
    panel.wait().assert_passed()
    assert panel.session.snapshot.path.endswith("my_rms_norm_2.py")
    panel.close()


def test_a_newer_edit_cancels_the_older_run_and_no_stale_result_shows():
    session = widgets.DiffPanel("quick_gelu", correct, **FEW).session
    assert session.wait() and session.diff
    session.add(hangs)
    assert (session.report, session.diff, session.grid) == (None, None, ())
    time.sleep(0.3)
    session.add(corpus("wrong_torch", "quick_gelu__wrong_slope"))
    assert session.wait(timeout=50).candidate == "quick_gelu__wrong_slope"
    session.add(hangs)
    session.cancel()
    assert session.wait(timeout=50) is None
    session.close()


def test_an_error_in_a_callback_is_shown_and_raised(monkeypatch):
    panel = widgets.DiffPanel("quick_gelu", correct, **FEW)
    panel.wait()
    monkeypatch.setattr(figures, "of_diff", lambda diff: int("<b>"))
    panel.zoom((0, 2), (0, 2))
    with pytest.raises(ValueError, match="<b>"):
        panel.wait()
    assert "&lt;b&gt;" in panel.children[0].children[1].value


@pytest.mark.external
def test_an_error_in_a_callback_fails_nbval(tmp_path):
    from browser import write_notebook

    make = "from workbench.widgets import TunePanel\npanel = TunePanel('quick_gelu', target='meta')"
    write_notebook(
        tmp_path / "broken.ipynb",
        make,
        "panel.space.value = '?'\npanel.children[1].children[2].click()",
    )
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env"]
    assert (
        "1 failed, 1 passed"
        in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    )


def three_bad_elements(x):
    out = correct(x)
    out[1500, 777] += 1
    out[3, 5], out[1900, 9] = math.nan, math.inf
    return out


def test_one_bad_element_of_a_big_tensor_shows_and_zoom_reaches_it():
    panel = widgets.DiffPanel("quick_gelu", three_bad_elements, **FEW, shape="rows=2000 width=800")
    assert not panel.wait()
    diff = panel.session.diff
    assert diff.errors.size < 10_000 and (diff.errors > diff.allowed).sum() == 1
    assert [(diff.specials == code).sum() for code in (1, 2)] == [1, 1]
    assert [element.index for element in diff.worst[:3]] == [[3, 5], [1900, 9], [1500, 777]]
    assert sum(diff.ulps) == sum(diff.reference_ulps) == 1_600_000
    assert len(json.dumps(panel.heatmap.figure, allow_nan=False)) < 200_000
    panel.zoom((1499, 1502), (775, 780))
    panel.wait()
    diff = panel.session.diff
    assert diff.values[1, 2] - diff.expected[1, 2] == pytest.approx(1)


def test_two_candidates_can_be_compared():
    def nudged(x):
        out = correct(x)
        out[2, 3] *= 2
        return out

    diff = workbench.diff("quick_gelu", nudged, "float32", against=correct, target="cpu")
    assert diff.against == "correct" and [element.index for element in diff.worst] == [[2, 3]]
    assert "output[2, 3]" in str(diff) and "array" not in str(diff)


def test_html_in_names_source_and_errors_stays_text(tmp_path):
    def attack(x):
        print("<script>")
        raise ValueError("<script>")

    attack.__name__ = "<script>"
    lab = workbench.Lab("quick_gelu", attack, **FEW)
    lab.wait()
    panels = [lab]
    for widget in panels:
        panels += getattr(widget, "children", ())
    shown = "".join(widget.value for widget in panels if type(widget).__name__ == "HTML")
    page = lab.ship.save_html(tmp_path / "page.html").read_text()
    for text in (shown, page, lab.session.report._repr_html_()):
        assert "&lt;script&gt;" in text and "<script>" not in text


def test_any_earlier_version_comes_back_after_a_restart(file):
    first = widgets.VerdictPanel("quick_gelu", "kernel.py:mine", **FEW)
    first.wait()
    file.with_name("sibling.py").write_text("SLOPE = 2\n")
    eventually(lambda: first.session.last_run == 2)
    first.close()

    history = workbench.History()
    assert [run.status for run in history.runs()] == ["failed", "passed"]
    assert "-SLOPE = 1.702\n+SLOPE = 2" in history.changes(1, 2)
    panel = widgets.HistoryPanel("quick_gelu", "kernel.py:mine", **FEW)
    assert not panel.wait()
    panel.restore(1)
    assert panel.wait()
    panel.close()


def test_writers_share_a_history_and_a_kill_loses_nothing():
    script = """
import itertools, sys, workbench
from workbench.candidates.snapshot import Chunk, Snapshot
for n in itertools.count():
    source = Snapshot(sys.argv[1], chunks=(Chunk(f"{n}" + "#" * 50_000),))
    print(workbench.History().add(source, workbench.CheckReport("op", "", "cpu")), flush=True)
"""
    writers = [
        subprocess.Popen([sys.executable, "-c", script, name], stdout=subprocess.PIPE)
        for name in "ab"
    ]
    saved = [int(writer.stdout.readline()) for writer in writers for _ in range(20)]
    for writer in writers:
        writer.kill()
        saved += map(int, writer.communicate()[0].split())
    history = workbench.History()
    assert len(set(saved)) == len(saved) and set(saved) <= {run.id for run in history.runs()}
    assert all(history.snapshot(run.id).source for run in history.runs(limit=50))


def test_format_1_keeps_opening_and_a_newer_one_is_left_alone(tmp_path):
    path = shutil.copy(ROOT / "tests" / "stored" / "history_1.sqlite", tmp_path)
    history = workbench.History(path)
    assert workbench.check("quick_gelu", history.snapshot(1), target="cpu", cases="")
    with sqlite3.connect(path) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(workbench.UsageError, match="newer"):
        history.add(freeze(correct), workbench.CheckReport("op", "", "cpu"))
