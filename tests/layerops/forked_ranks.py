"""Runs functions on real ranks. One server imports torch, and forks fresh ranks for each."""

import contextlib
import datetime
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path


@contextlib.contextmanager
def launcher():
    """Gives `launch(function, size)`, which gives what each rank returned, or None if it died."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__], **pipes) as server:

        def launch(function, size=2, timeout=30):
            address = f"{function.__module__}:{function.__name__}"
            print(json.dumps([address, size, timeout]), file=server.stdin, flush=True)
            outcomes = json.loads(server.stdout.readline())
            for outcome in outcomes:
                assert "error" not in outcome, outcome["error"]
            return [outcome.get("result") for outcome in outcomes]

        yield launch


def _be_a_rank(function, rank, size, timeout, folder):
    import torch
    import torch.distributed as dist

    os.dup2(2, 1)
    signal.alarm(120)
    try:
        torch.set_num_threads(1)
        torch.manual_seed(rank)
        options = {"rank": rank, "world_size": size, "timeout": datetime.timedelta(seconds=timeout)}
        dist.init_process_group("gloo", f"file://{folder}/store", **options)
        outcome = {"result": function(rank)}
    except BaseException:
        outcome = {"error": traceback.format_exc()}
    (folder / str(rank)).write_text(json.dumps(outcome))
    os._exit(0)


def _serve():
    import torch.distributed.tensor  # noqa: F401  # Or `assert_close` would, in every rank.

    import layerops.collectives.implementations  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    for line in sys.stdin:
        address, size, timeout = json.loads(line)
        function = pkgutil.resolve_name(address)
        with tempfile.TemporaryDirectory() as folder:
            for rank in range(size):
                if os.fork() == 0:
                    _be_a_rank(function, rank, size, timeout, Path(folder))
            for _ in range(size):
                os.wait()
            files = [Path(folder, str(rank)) for rank in range(size)]
            outcomes = [json.loads(file.read_text()) if file.exists() else {} for file in files]
        print(json.dumps(outcomes), flush=True)


if __name__ == "__main__":
    _serve()
