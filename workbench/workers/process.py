"""One worker process, as its parent sees it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from workbench.workers import endings, scratch
from workbench.workers.output import Output

_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8",
    "PYTHONBREAKPOINT": "0",
    "TRITON_INTERPRET": "0",
    # Inductor's pool of compilers would hold a copy of torch for each core.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


class WorkerProcess:
    def __init__(self, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        watched, self._lifeline = os.pipe()
        inherited = (theirs.fileno(), watched)
        self._scratch = scratch.new_path()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "workbench.workers.serve", *map(str, inherited)],
            pass_fds=inherited,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **_ENVIRONMENT, **environment, scratch.VARIABLE: self._scratch},
            start_new_session=True,  # A group of its own: its children are killed with it.
        )
        theirs.close()
        os.close(watched)
        self.connection = Connection(ours.detach())
        self._pipes: dict[str, Any] = {
            "stdout": self._process.stdout,
            "stderr": self._process.stderr,
        }
        for pipe in self._pipes.values():
            os.set_blocking(pipe.fileno(), False)
        self._stats = psutil.Process(self._process.pid)
        self.jobs_begun = 0

    def is_running(self) -> bool:
        return not self.connection.closed and self._process.poll() is None

    def receive(self, seconds: float, output: Output) -> tuple[str, Any] | None:
        """The next message, if one comes in time. Raises EOFError once the worker is gone."""
        ready = wait([self.connection, *self._pipes.values()], seconds)
        if self.connection not in ready and self._process.poll() is not None:
            raise EOFError
        message = self.connection.recv() if self.connection in ready else None
        for name, pipe in self._pipes.items():
            if pipe in ready:
                output.drain(name, pipe)
        return message

    def family(self, limit: int) -> tuple[int, bool]:
        """The bytes that it and its children hold, and whether a child (a compiler) is busy."""
        try:
            children = self._stats.children(recursive=True)
            resident = sum(member.memory_info().rss for member in (self._stats, *children))
            if resident > limit and children:  # Ranks share most of their pages. This is slower.
                sizes = (member.memory_full_info() for member in (self._stats, *children))
                resident = sum(getattr(size, "pss", size.uss) for size in sizes)
            return resident, any(child.status() == psutil.STATUS_RUNNING for child in children)
        except psutil.Error:
            return 0, False

    def how_it_ended(self, output: Output) -> tuple[str, str]:
        """The kind of ending and a sentence about it, for a worker that has stopped answering."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        return endings.ending(self._process.returncode, self._where(output))

    def where_it_is(self, output: Output) -> str:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGUSR1)
        time.sleep(0.1)
        return self._where(output)

    def _where(self, output: Output) -> str:
        output.drain("stdout", self._pipes["stdout"])
        output.drain("stderr", self._pipes["stderr"], show=False)
        return endings.users_place(output.tail)

    def kill(self) -> None:
        if not self.connection.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self.close_handles()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def close_handles(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            os.close(self._lifeline)
            for pipe in self._pipes.values():
                pipe.close()
