import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import layerops
import workbench
from conftest import CORRECT, ROOT, causes, corpus
from models import tiny
from ray_cluster import HOST, running_cluster
from test_workers import correct, hangs, segfaults
from workbench.candidates import cells
from workbench.candidates.capture import freeze
from workbench.cli import main
from workbench.jobs import target_choice
from workbench.workers.cluster import nodes
from workbench.workers.cluster.connection import connect
from workbench.workers.protocol import Cancelled

pytestmark = pytest.mark.slow
FEW = {"cases": ["rows=1", "rows=2"], "dtypes": "fp32"}


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster
        workbench.shutdown()


def node_of(ran_on):
    return re.search(r"on node (\w+)", ran_on)[1]


def verdict(report):
    results = [(r.case, r.status, r.kind, r.error) for r in report.results]
    return report.status, results, report.failure and (report.failure.smallest, causes(report))


def scaled(x, slope=1.702, unused=0):
    return x * (slope * x).sigmoid()


@pytest.mark.parametrize(
    ("op", "candidate", "options", "status"),
    [
        ("rms_norm", "production", {}, "passed"),
        ("quick_gelu", lambda x: scaled(x, 1.7), {}, "failed"),
        ("quick_gelu", segfaults, FEW, "failed"),
        ("quick_gelu", hangs, FEW | {"timeout": 2}, "failed"),
        ("quick_gelu", lambda: None, {}, "could_not_run"),
        ("rms_norm", "triton", FEW | {"target": "fake:cuda"}, "passed"),
        ("all_reduce", corpus("collectives", "correct"), FEW | {"world_size": 3}, "passed"),
    ],
)
def test_the_verdict_is_the_same_as_here(cluster, op, candidate, options, status):
    there = workbench.check(op, candidate, cluster=cluster.address, **options)
    here = workbench.check(op, candidate, **{"target": "cpu"} | options)
    assert there.status == status and verdict(there) == verdict(here)
    assert status == "could_not_run" or node_of(there.ran_on)


def test_a_whole_model_gets_the_same_verdict_as_here(cluster):
    def ignores_its_weight(x, weight, eps):
        return layerops.rms_norm(x, weight.new_ones(weight.shape), eps)

    options = {"target": "cpu", "enforce_eager": True, "new_tokens": 4, "on_progress": None}
    model, swap = tiny(), {"rms_norm@1.input_layernorm": ignores_its_weight}
    there, here = (
        workbench.e2e(model, swap=swap, cluster=where, **options)
        for where in (cluster.address, None)
    )
    assert there.status == "failed" and there.at_fault == here.at_fault != []


def test_the_command_line_takes_a_cluster(cluster, capsys):
    words = f"check all_reduce --world-size 3 --case rows=2 --json --cluster {cluster.address}"
    assert main(words.split()) == 0
    assert re.search("3 ranks.* on node", json.loads(capsys.readouterr().out)["ran_on"])


def test_a_cell_and_a_file_that_the_nodes_lack_get_there(cluster, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(CORRECT + "print('loaded there')\n")
    (tmp_path / "sibling.py").write_text("SLOPE = 1.702\n")
    snapshot = freeze(f"{tmp_path}/mine.py:mine")
    shutil.rmtree(tmp_path)
    assert workbench.check("quick_gelu", snapshot, cluster=cluster.address, **FEW).passed
    assert "loaded there" in capsys.readouterr().out

    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    workbench.load_ipython_extension(shell)
    shell.run_cell("SLOPE = 1.702")
    shell.run_cell("%%kernel quick_gelu\ndef in_a_cell(x):\n    return x * (SLOPE * x).sigmoid()")
    lab = workbench.Lab("quick_gelu", cluster=cluster.address, dtype="fp32", shape="rows=3")
    try:
        assert lab.wait(300).passed and lab.session.report.candidate == "in_a_cell"
        assert node_of(lab.session.timing.ran_on) and not lab.session.diff.problem
    finally:
        lab.close()
        cells.kernels.clear()


def test_a_crashing_kernel_is_not_retried(cluster, tmp_path):
    def crashes(x):
        with open(tmp_path / "calls", "a") as file:
            file.write(".")
        os.abort()

    workbench.shutdown()
    report = workbench.check("quick_gelu", crashes, cluster=cluster.address)
    assert report.failure.first.kind == "crashed" and (tmp_path / "calls").read_text() == "."


def test_cancel_stops_the_job_and_frees_the_node(cluster):
    cancel = threading.Event()
    options = FEW | {"cluster": cluster.address, "timeout": 600}
    with pytest.raises(Cancelled):
        workbench.check(
            "quick_gelu", hangs, on_result=lambda _: cancel.set(), cancel=cancel, **options
        )
    assert workbench.check("quick_gelu", correct, **options).passed


def test_leaving_ray_during_a_job_starts_no_cluster(cluster):
    ray = connect(cluster.address)
    options = FEW | {"cluster": cluster.address}
    report = workbench.check("quick_gelu", hangs, on_result=lambda _: ray.shutdown(), **options)
    assert "Ray was shut down" in report.reason and not ray.is_initialized()
    assert workbench.check("quick_gelu", correct, **options).passed


def test_a_debugger_reads_from_here(cluster, monkeypatch, capsys):
    def stops(x):
        breakpoint()
        return correct(x)

    lines = iter(["p len(x) * 111", "c"])
    monkeypatch.setattr("builtins.input", lambda: next(lines))
    assert workbench.debug("quick_gelu", stops, "fp32 rows=3", cluster=cluster.address).passed
    assert "333" in capsys.readouterr().out


def test_a_timing_has_its_node_to_itself(cluster):
    ray, free = connect(cluster.address), []

    def look(report):
        time.sleep(1)  # Ray's counts lag.
        free.append(ray.available_resources().get("CPU", 0))

    workbench.shutdown()
    options = {"cases": "rows=4", "dtypes": "fp32", "peers": "eager", "on_result": look}
    assert workbench.bench("quick_gelu", correct, cluster=cluster.address, **options).passed
    assert free[0] <= ray.cluster_resources()["CPU"] - 1


def replacing_the_second_node(cluster, is_half_way):
    """An `on_result` that kills it once. Afterwards, `finish()` starts another."""
    killed = []

    def on_result(report):
        if not killed and is_half_way(report):
            killed.append(cluster.kill())

    def finish():
        assert killed
        cluster.add_node()

    return on_result, finish


def test_a_sweep_fans_out_and_survives_a_node_killed_half_way(cluster):
    cases = [f"float32 rows={rows} width=576" for rows in range(1, 41)]

    def both_have_worked(report):
        return len({cell.ran_on for cell in report.cells}) == 2 and len(report.cells) >= 20

    kill, finish = replacing_the_second_node(cluster, both_have_worked)
    options = {"cases": cases, "dtypes": "fp32", "peers": "eager", "on_result": kill}
    report = workbench.bench("quick_gelu", correct, cluster=cluster.address, **options)
    finish()
    assert report.passed and [str(cell.case) for cell in report.cells] == cases
    assert all(cell.outcome for cell in report.cells) and "several devices" in str(report)


def test_tuning_survives_a_node_killed_half_way(cluster):
    space = {"slope": [1.702, 1.7], "unused": range(8)}
    kill, finish = replacing_the_second_node(cluster, lambda report: len(report.valid_configs) >= 4)
    options = FEW | {"budget": 600, "on_result": kill}
    report = workbench.tune("quick_gelu", scaled, space, cluster=cluster.address, **options)
    finish()
    assert (len(report.valid_configs), len(report.dropped), len(report.winners)) == (8, 8, 2)
    assert {winner.parameters["slope"] for winner in report.winners} == {1.702}


def test_what_the_cluster_lacks_is_named(cluster):
    with pytest.raises(
        workbench.UsageError, match=r"no node .* has a cuda device; its nodes have cpu"
    ):
        workbench.check("rms_norm", target="cuda", cluster=cluster.address)
    with pytest.raises(workbench.UsageError, match="connected to the Ray cluster at"):
        workbench.check("rms_norm", cluster=cluster.client_address)


def test_a_gpu_job_goes_to_the_node_that_claims_one(cluster):
    cluster.add_node(num_gpus=1, resources={"accelerator_type:AMD-Instinct-MI300X-OAM": 1})
    try:
        assert target_choice.resolve(None, cluster.address).name == "rocm"
        with pytest.raises(workbench.UsageError, match="has 2 rocm devices"):
            workbench.check("all_reduce", cluster=cluster.address)
        # Ray takes a node's word for its GPUs, and the worker there does not.
        with pytest.raises(workbench.UsageError, match="has no rocm device that torch can use"):
            workbench.check("rms_norm", cluster=cluster.address)
    finally:
        cluster.kill()


@contextlib.contextmanager
def held_by_other_work(cluster, node_id):
    """Gives a function that ends that work early."""
    workbench.shutdown()
    ray = connect(cluster.address)
    place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
    other = ray.remote(num_cpus=1, scheduling_strategy=place)(type("Other", (), {})).remote()
    try:
        ray.get(other.__ray_ready__.remote())
        yield lambda: ray.kill(other)
    finally:
        ray.kill(other)


def test_a_busy_node_is_passed_over_and_an_idle_one_is_given_back(cluster, monkeypatch):
    monkeypatch.setattr("workbench.workers.cluster.actors._IDLE_SECONDS", 1)
    while len(seats := nodes.seats(target_choice.resolve("cpu", cluster.address))) > 2:
        time.sleep(1)  # Ray has yet to notice a node that an earlier test killed.
    first = seats[0].node_id
    with held_by_other_work(cluster, first):
        report = workbench.check(
            "quick_gelu", correct, target="cpu", cluster=cluster.address, **FEW
        )
        assert report.passed and not first.startswith(node_of(report.ran_on))
        ray = connect(cluster.address)
        assert ray.get(ray.remote(num_cpus=1)(lambda: "free").remote(), timeout=60) == "free"


def test_a_check_whose_node_dies_starts_again_on_another(cluster):
    def slow(x):
        time.sleep(0.3)
        return correct(x)

    seen = []
    with held_by_other_work(cluster, cluster.head_id) as free_the_head:

        def on_result(report):
            seen.append(node_of(report.ran_on))
            if len(seen) == 2:
                cluster.kill()
                free_the_head()

        options = {"cases": [f"fp32 rows={rows}" for rows in range(20)], "on_result": on_result}
        report = workbench.check(
            "quick_gelu", slow, target="cpu", cluster=cluster.address, **options
        )
    cluster.add_node()
    assert report.passed and len(report.results) == 20 and seen[0] != seen[-1]


def test_a_node_without_the_workbench_is_named(cluster, tmp_path, monkeypatch):
    (tmp_path / "workbench.py").write_text("raise ModuleNotFoundError('no workbench here')")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), os.pathsep)
        cluster.add_node(resources={"HPU": 1})
    try:
        with pytest.raises(workbench.UsageError, match="cannot import the workbench"):
            workbench.check("rms_norm", target="hpu", cluster=cluster.address)
    finally:
        cluster.kill()


def test_a_node_with_another_checkout_is_refused(cluster, tmp_path):
    shutil.copytree(ROOT / "workbench", tmp_path / "workbench")
    with open(tmp_path / "workbench" / "errors.py", "a") as file:
        file.write("# Edited.\n")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    run = in_a_new_process(cluster.address, PYTHONPATH=path)
    assert run.returncode == 1 and "other versions: kernel-workbench's source is" in run.stderr


def in_a_new_process(address, **variables):
    workbench.shutdown()
    script = f"""
import sys, workbench
report = workbench.check("quick_gelu", lambda x: x * (1.702 * x).sigmoid(), cluster={address!r})
assert "torch" not in sys.modules
print(report.to_json())
"""
    command = [sys.executable, "-P", "-c", script]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_a_laptop_connects_through_rays_client(cluster):
    run = in_a_new_process(cluster.client_address)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["passed"]


def test_an_address_with_no_cluster_starts_none(cluster):
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        run = in_a_new_process(f"{HOST}:{unused.getsockname()[1]}")
    assert "no Ray cluster answers at" in run.stderr


def test_the_test_cluster_stays_on_loopback(cluster):
    ends = set()
    for process in psutil.Process().children(recursive=True):
        try:
            connections = process.net_connections("inet")
        except psutil.NoSuchProcess:
            continue
        ends |= {end.ip for each in connections for end in (each.laddr, each.raddr) if end}
    assert {ip.removeprefix("::ffff:") for ip in ends} - {"::1"} == {HOST}
