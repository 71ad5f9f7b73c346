import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time

import psutil
import pytest
import torch

import workbench
from workbench.candidates.capture import freeze
from workbench.workers import scratch


def correct(x):
    return x * torch.sigmoid(1.702 * x)


def segfaults(x):
    return ctypes.string_at(0) if len(x) == 2 else correct(x)


def hangs(x):
    while len(x) == 2:
        pass
    return correct(x)


def exits(x):
    return os._exit(3) if len(x) == 2 else correct(x)


def asks_to_exit(x):
    return sys.exit() if len(x) == 2 else correct(x)


def hoards(x):
    hoard = []
    while len(x) == 2:
        hoard.append(torch.ones(2**24))
    return correct(x)


def check(candidate, **options):
    options = {"cases": ["rows=1", "rows=2"], "dtypes": "fp32", "timeout": 2} | options
    return workbench.check("quick_gelu", candidate, target="cpu", **options)


def workers(parent=None):
    """Every template, and then their forks."""
    family = psutil.Process(parent).children(recursive=True)
    return [p for p in family if is_ours(p)]


def is_ours(process):
    with contextlib.suppress(psutil.Error):
        return "workbench.workers.template" in process.cmdline()


def have_ended(processes):
    for _ in range(100):
        if not any(map(is_ours, processes)):
            return True
        time.sleep(0.1)
    return False


@pytest.fixture(scope="module")
def small_template():
    """What earlier tests made it import would count toward a memory limit."""
    workbench.shutdown()


@pytest.mark.parametrize(
    ("candidate", "kind", "words"),
    [
        (segfaults, "crashed", f"SIGSEGV (segmentation fault) at {__file__}, line"),
        (hangs, "hung", "in hangs"),
        (exits, "exited", "status 3"),
        (asks_to_exit, "exited", "SystemExit"),
        (hoards, "out_of_memory", "more than 1.5 GB"),
    ],
)
def test_a_lost_worker_costs_one_result(candidate, kind, words, monkeypatch, small_template):
    monkeypatch.setenv("WORKBENCH_MEMORY_GB", "1.5")
    report = check(candidate, timeout=20 if candidate is hoards else 2)
    assert [result.status for result in report.results] == ["passed", "failed"]
    assert (report.failure.first.kind, report.failure.first.case["rows"]) == (kind, 2)
    assert words in report.failure.first.detail
    assert check(correct).passed


def test_prints_and_tracebacks_reach_the_user(capsys):
    def talks(x):
        print("from the kernel")
        raise ValueError("no good")

    report = check(talks)
    assert "from the kernel" in capsys.readouterr().out
    assert (
        f'test_workers.py", line {talks.__code__.co_firstlineno + 2}' in report.failure.first.detail
    )


def test_a_candidates_global_settings_reach_nothing_else():
    def meddles(x):
        out = correct(x)
        torch.set_default_dtype(torch.bfloat16)
        torch.set_num_threads(1)
        return out

    before = check(correct).ran_on
    assert check(meddles, cases=["rows=71", "rows=72"]).passed
    assert check(correct).ran_on == before
    assert check(lambda x: correct(x).to(torch.get_default_dtype())).passed


def test_an_interrupt_stops_the_job(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    check(correct)

    def interrupt(_):
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()

    def says_who_hangs(x):
        (tmp_path / "pid").write_text(str(os.getpid()))
        return hangs(x)

    with pytest.raises(KeyboardInterrupt):
        check(says_who_hangs, timeout=60, on_result=interrupt)
    assert have_ended([p for p in workers() if p.pid == int((tmp_path / "pid").read_text())])
    assert check(correct).passed


@pytest.mark.external
def test_no_worker_opens_a_port_or_outlives_a_killed_parent():
    script = """
import workbench
def stuck(x):
    print("stuck", flush=True)
    sum(range(10**15))  # Holds the GIL.
workbench.check("quick_gelu", stuck, target="cpu")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        assert b"stuck" in parent.stdout.readline()
        family = workers(parent.pid)
        assert len(family) == 3  # The template, the worker and the candidate's process.
        assert not any(process.net_connections("inet") for process in family)
        parent.kill()
    assert have_ended(family)


@pytest.mark.slow
def test_two_hundred_jobs_with_a_quarter_lost():
    workbench.shutdown()
    us = psutil.Process()
    others = set(us.children(recursive=True))
    check(correct)
    template = workers()[0]
    before = us.num_fds(), us.memory_info().rss, template.memory_info().rss, template.num_fds()
    for job in range(200):
        candidate = (segfaults, hangs, exits)[job // 4 % 3] if job % 4 == 0 else correct
        assert check(candidate, timeout=0.5).status == ("passed" if job % 4 else "failed")
    time.sleep(1)
    assert len(set(us.children(recursive=True)) - others) == 3  # Template, worker and spare.
    assert us.num_fds() == before[0] and template.num_fds() <= before[3] + 2
    assert us.memory_info().rss < before[1] + 10 * 2**20
    assert template.memory_info().rss < before[2] + 30 * 2**20


def test_a_snapshot_needs_none_of_its_files_on_the_workers_disk(tmp_path, monkeypatch):
    """As on a cluster's node."""
    folder = tmp_path / "laptop"
    files = {
        "mine.py": "from pack.inner import gate\ndef mine(x):\n    return x * gate(x)\n",
        "pack/__init__.py": "",
        "pack/inner.py": "from . import slope\ndef gate(x):\n    return (slope.of() * x).sigmoid()",
        "pack/slope.py": "def of():\n    from loose import value\n    return value.SLOPE\n",
        "loose/value.py": "SLOPE = 1.702\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(folder)

    def closure(x):
        from pack import inner

        return x * inner.gate(x)

    snapshots = [freeze(f"{folder}/mine.py:mine"), freeze(closure)]
    shutil.rmtree(folder)
    for snapshot in snapshots:
        check(snapshot).assert_passed()


def test_a_new_worker_removes_only_abandoned_scratch_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def made_long_ago():
        path, lock = scratch.create()
        os.utime(path, (0, 0))
        return path, lock

    os.close(made_long_ago()[1])
    assert {made_long_ago()[0], made_long_ago()[0]} == set(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("cluster", "words"), [("local", "'ray://host:port'"), ("", "not ''"), (True, "not True")]
)
def test_a_cluster_is_only_ever_an_address(cluster, words):
    with pytest.raises(workbench.UsageError, match=words):
        check(correct, cluster=cluster)
    assert "ray" not in sys.modules or not sys.modules["ray"].is_initialized()
