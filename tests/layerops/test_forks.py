"""What importing layerops does to a process, and to its forked children."""

import subprocess
import sys

import pytest

from forked_python import python

pytestmark = pytest.mark.external


def test_a_child_keeps_its_threads_unless_they_were_lost_before_the_import():
    script = """
import os, signal, sys, threading, time, numpy, torch
torch.set_num_threads(2)
x = torch.from_numpy(numpy.ones((512, 1024), "float32"))

def in_child(*steps):
    if not (child := os.fork()):
        signal.alarm(120)
        for step in steps:
            step()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def runs_on(threads):
    import layerops
    layerops.gelu_new(x[:1])
    before = len(os.listdir("/proc/self/task"))
    assert (abs(layerops.gelu_new(x).numpy() - 0.841192) < 1e-5).all()
    assert len(os.listdir("/proc/self/task")) - before == threads - 1
    assert (abs(layerops.gelu_new(x[:, ::2]).numpy() - 0.841192) < 1e-5).all()  # torch copies it.

on_one, on_both = lambda: runs_on(1), lambda: runs_on(2)
in_child(on_both)  # The parent has neither threads nor layerops.
x + x
in_child(on_one, lambda: in_child(on_one))  # It has threads.
import layerops
in_child(on_both, lambda: in_child(on_both))  # It has both, and has not used the op.
threading.Thread(target=layerops.gelu_new, args=[x[:1]]).start()
while "numba" not in sys.modules:
    time.sleep(0.001)
in_child(on_both)  # Another thread is loading it.
for thread in threading.enumerate()[1:]:
    thread.join()
on_both()
in_child(on_both)
expected = layerops.gelu_new(x).numpy()
in_child(lambda: numpy.testing.assert_array_equal(layerops.gelu_new(x).numpy(), expected))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)


def test_the_import_and_a_call_change_no_setting():
    script = """
import torch
def settings():
    return (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
            torch.get_float32_matmul_precision(), torch.get_rng_state().tolist(),
            torch._dynamo.config.get_config_copy())
before = settings()
import layerops
layerops.gelu_new(torch.ones(512, 1024))
assert settings() == before
"""
    python("-c", script)
