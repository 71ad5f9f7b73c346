import contextlib
import inspect
import json
import re

import psutil
import pytest

import workbench
from conftest import causes, corpus
from layerops.collectives import cpu
from test_workers import workers

pytestmark = pytest.mark.usefixtures("compiled_adders")
SOURCE = inspect.getsource(cpu).splitlines(keepends=True)
BARRIERS = [at for at, line in enumerate(SOURCE) if "shared.barrier()" in line]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(name, **options):
    options = {"cases": ["rows=19", "calls=2"], "dtypes": "fp32", "target": "cpu"} | options
    return workbench.check("all_reduce", corpus("collectives", name), **options)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("world_size", "dtypes"), [(2, "fp16"), (4, "bf16"), slow(2, None), slow(4, None)]
)
def test_all_reduce_passes(world_size, dtypes):
    report = workbench.check("all_reduce", target="cpu", world_size=world_size, dtypes=dtypes)
    report.assert_passed()
    assert not report.with_status("skipped") and f"{world_size} ranks" in report.ran_on
    slowed = {dict(result.case.settings).get("slowed") for result in report.results}
    assert slowed == {None, *range(world_size)}


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3, 8])
@pytest.mark.parametrize("name", ["one_shot", "two_shot", "backend", "reference"])
def test_each_implementation_passes(name, world_size):
    workbench.check("all_reduce", name, target="cpu", world_size=world_size).assert_passed()


@pytest.mark.sweep
@pytest.mark.parametrize("world_size", [2, slow(4)])
@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_copy_with_one_barrier_removed_fails(barrier, world_size, tmp_path):
    (tmp_path / "copy_of.py").write_text("".join(SOURCE[:barrier] + SOURCE[barrier + 1 :]))
    function = re.findall(r"^def (\w+)", "".join(SOURCE[:barrier]), re.MULTILINE)[-1]
    address = f"{tmp_path}/copy_of.py:{function}"
    report = workbench.check("all_reduce", address, target="cpu", world_size=world_size)
    guards_reuse = "still reading" in SOURCE[barrier]
    assert causes(report) == ["reused buffer" if guards_reuse else "missing barrier"]
    if guards_reuse:
        exec(report.failure.test, written := {})
        with pytest.raises(AssertionError, match=f"{world_size} ranks: reused buffer"):
            written[f"test_{function}"]()


def test_stopping_a_rank_finds_a_race_within_one_line():
    stopped = ["stopped=0 calls=200", "stopped=1 calls=200"]
    assert causes(check("reads_early_within_one_line", cases=stopped)) == ["reused buffer"]
    assert check("correct", cases=stopped).passed


def test_a_kernels_declared_limits_hold():
    report = check("in_place", cases=["calls=3", "layout=mixed", "rows=2"])
    assert [result.status for result in report.results] == ["passed", "skipped", "passed"]


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        slow("own_share_first", "ranks_differ", "every rank must get the same bits"),
        slow("averages", "wrong_values", "wrong scale"),
        ("undeclared_in_place", "changed_input", "overwrote its input"),
        ("keeps_its_output", "reused_output", "changed after its call"),
        ("crashes_on_one_rank", "crashed", r"rank 1 crashed with SIGSEGV .* in crashes_on"),
        ("hangs_on_one_rank", "hung", r"rank 1 hung at .*collectives\.py"),
        slow("raises_on_one_rank", "raised", "on rank 1, ValueError: no good"),
    ],
)
def test_a_faulty_collective_is_explained(name, kind, words):
    size = 3 if name == "own_share_first" else 2
    report = check(name, world_size=size, timeout=2 if kind == "hung" else 60)
    assert report.failure.first.kind == kind
    assert re.search(words, str(report))


def test_no_rank_outlives_its_job_or_listens_beyond_loopback():
    seen = set()

    def look(report):
        if len(report.results) == 1:  # The next case keeps the ranks busy meanwhile.
            for process in workers():
                with contextlib.suppress(psutil.NoSuchProcess):  # An earlier job's has ended.
                    seen.update((process, at.laddr.ip) for at in process.net_connections("inet"))

    assert check("correct", on_result=look, cases=["rows=1", "slowed=0 calls=30"]).passed
    assert len({process for process, _ in seen}) == 2
    assert {(process.is_running(), ip) for process, ip in seen} == {(False, "127.0.0.1")}


@pytest.mark.parametrize(
    ("op", "options", "words"),
    [
        ("rms_norm", {"world_size": 2}, "world_size is for all_reduce"),
        ("all_reduce", {"world_size": 1}, "from 2 to 64"),
        ("all_reduce", {"backward": True}, "plain calls"),
        ("all_reduce", {"cases": "slowed=2"}, "from 0 to 1"),
        ("all_reduce", {"candidate": "numba"}, "it has reference, backend"),
        slow("all_reduce", {"target": "meta"}, "ranks need the target"),
    ],
)
def test_a_bad_request_is_named(op, options, words):
    with pytest.raises(workbench.UsageError, match=words):
        workbench.check(op, **{"target": "cpu"} | options)


def test_bench_times_every_rank_beside_gloo():
    verdict = check("correct")
    options = {"cases": ["rows=1", "rows=64"], "dtypes": "fp32", "verdict": verdict}
    report = workbench.bench(
        "all_reduce", corpus("collectives", "correct"), target="cpu", **options
    )
    report.assert_passed()
    assert [cell.bytes for cell in report.cells] == [576 * 4, 64 * 576 * 4]
    assert all(
        [peer.name for peer in cell.peers] == ["gloo", "production"] for cell in report.cells
    )
    assert json.loads(report.to_json())["check"]["world_size"] == 2


@pytest.mark.slow
def test_the_lab_checks_and_times_a_collective(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lab = workbench.Lab("all_reduce", target="cpu", world_size=3, dtype="bf16", shape="rows=2")
    try:
        assert lab.wait().passed and "3 ranks" in lab.session.timing.ran_on
        copy = lab.author.start_from("two_shot")
        assert lab.wait().passed and lab.session.snapshot.path == str(tmp_path / copy)
    finally:
        lab.close()
