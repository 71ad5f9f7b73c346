"""A target's template and its forks, as the user's process sees them."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import psutil

from workbench.core.targets import Target
from workbench.workers import environment, exit_status, protocol, scratch, template
from workbench.workers.activity import ActivityFile
from workbench.workers.forks import Fork
from workbench.workers.job import WarmUp
from workbench.workers.output import Output

_EXIT_SECONDS = 2.0
_MOST_DRAINS = 16


class Usage(NamedTuple):
    resident_bytes: int
    is_compiling: bool


class Template:
    """It has one `worker`, which takes the jobs and asks for any other fork that they need."""

    def __init__(self, target: Target, warm_up: WarmUp) -> None:
        self._warm_up = warm_up
        self._target, self._made_from = target, self._ingredients(target)
        listening, self._requests = socket.socketpair(type=socket.SOCK_DGRAM)
        watched, self._lifeline = os.pipe()
        inherited = (listening.fileno(), self._requests.fileno(), watched)
        self._scratch, self._scratch_lock = scratch.create()
        self.activity = ActivityFile(self._scratch)
        start = f"{warm_up.__module__}:{warm_up.__qualname__}"
        how = start if environment.can_fork(target) else template.SPAWN
        at_once = ["workbench.devices.fake_gpu"] if target.chip else []  # Or each fork would.
        self._process = subprocess.Popen(
            template.command("template", *inherited, how, *at_once),
            pass_fds=inherited,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=environment.working_folder() or self._scratch,
            env=self._made_from[0] | {scratch.VARIABLE: str(self._scratch)},
            start_new_session=True,  # A terminal's Ctrl-C is for the caller alone.
        )
        listening.close()
        os.close(watched)
        self._pipes: dict[str, Any] = {
            "stdout": self._process.stdout,
            "stderr": self._process.stderr,
        }
        for pipe in self._pipes.values():
            os.set_blocking(pipe.fileno(), False)
        self._stats = psutil.Process(self._process.pid)
        self.worker = Fork(self._requests)

    @staticmethod
    def _ingredients(target: Target) -> tuple[dict[str, str], object]:
        return environment.variables_for(target), environment.installed_code()

    def is_current(self) -> bool:
        """Whether it is what a new one would be."""
        is_whole = self._process.poll() is None and self.activity.path.exists()
        return is_whole and self._made_from == self._ingredients(self._target)

    def replace_worker(self) -> None:
        self.worker.kill(waits=True)
        with contextlib.suppress(OSError):  # The template has gone too, and will be replaced.
            self.worker = Fork(self._requests)

    def prepare_for_a_job(self) -> None:
        if not self.worker.connection.closed:
            self.worker.send((protocol.PREPARE, (self._target, self._warm_up, True)))

    def receive(self, seconds: float, output: Output) -> tuple[str, Any] | None:
        """The next message, if one comes in time. Raises EOFError once the worker is gone."""
        connection = self.worker.connection
        ready = wait([connection, *self._pipes.values()], seconds)
        if connection not in ready and not self.worker.is_running():
            raise EOFError
        message = self.worker.receive() if connection in ready else None
        for name, pipe in self._pipes.items():
            if pipe in ready:
                output.drain(name, pipe)
        return message

    def drain(self, output: Output) -> None:
        """What is left in the pipes would be taken for the next job's."""
        for _ in range(_MOST_DRAINS):
            if not (ready := wait(self._pipes.values(), 0)):
                return
            for name, pipe in self._pipes.items():
                if pipe in ready:
                    output.drain(name, pipe)

    def usage(self, limit: int) -> Usage:
        try:
            members = self._stats.children(recursive=True)
        except psutil.Error:
            return Usage(0, False)
        sizes, is_compiling = {}, False
        for member in members:
            with contextlib.suppress(psutil.Error):
                sizes[member] = member.memory_info().rss
                is_a_fork = member.ppid() == self._process.pid
                is_compiling |= not is_a_fork and member.status() == psutil.STATUS_RUNNING
        if sum(sizes.values()) > limit:  # Forks share most of their pages. This is slower.
            for member in (*sizes, self._stats):
                with contextlib.suppress(psutil.Error):
                    size = member.memory_full_info()
                    sizes[member] = getattr(size, "pss", size.uss)
        return Usage(sum(sizes.values()), is_compiling)

    def how_it_ended(self, code: int | None, output: Output) -> tuple[str, str]:
        """The kind of ending and a sentence about it, for a process that has stopped answering."""
        return exit_status.ending(code, self._where(output))

    def workers_exit_code(self) -> int | None:
        if (code := self.worker.exit_code(_EXIT_SECONDS)) is not None:
            return code
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        return self._process.returncode

    def where_it_is(self, output: Output, pid: int | None = None) -> str:
        """The user's line in that fork, or in any."""
        output.tail = ""
        with contextlib.suppress(psutil.Error):
            for fork in self._stats.children():  # In turn, or their stacks would be mixed.
                if pid in (None, fork.pid):
                    fork.send_signal(signal.SIGUSR1)
                    time.sleep(0.05)
        return self._where(output)

    def _where(self, output: Output) -> str:
        output.drain("stdout", self._pipes["stdout"])
        output.drain("stderr", self._pipes["stderr"], show=False)
        return exit_status.users_place(output.tail)

    def kill(self) -> None:
        members = []
        with contextlib.suppress(psutil.Error):
            members = self._stats.children(recursive=True)
        for member in (*members, self._stats):
            with contextlib.suppress(psutil.Error):
                member.kill()
        self._process.wait()
        self.close_handles()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def close_handles(self) -> None:
        self.worker.close_handles()
        self._requests.close()
        self.activity.close()
        os.close(self._lifeline)
        os.close(self._scratch_lock)
        for pipe in self._pipes.values():
            pipe.close()
