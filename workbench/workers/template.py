"""The template process: it imports the libraries, runs nothing, and is forked for each worker.

It must stay safe to fork, so it starts no thread, runs no parallel op and opens no device.
"""

import contextlib
import faulthandler
import fcntl
import gc
import os
import pkgutil
import select
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from workbench.workers import forks, preload

SPAWN = "spawn"  # In place of the warm-up's name: each worker is a new interpreter, not a copy.
_MOST_REQUEST_BYTES = 2**20


def die_with_owner(lifeline: int) -> None:
    """The owner never writes to this pipe, and the system closes it however the owner ends."""
    if sys.platform == "linux":
        # The kernel itself kills the group, so this works while native code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        with contextlib.suppress(OSError):  # When memory runs out, lose this and not the notebook.
            Path("/proc/self/oom_score_adj").write_text("1000")
    if select.select([lifeline], [], [], 0)[0]:
        os.killpg(0, signal.SIGKILL)


def _watch(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _work(requests: int, connection: int, lifeline: int) -> NoReturn:
    from workbench.workers.worker import serve

    for inherited in (requests, connection, lifeline):
        os.set_inheritable(inherited, False)
    die_with_owner(lifeline)
    if sys.platform != "linux":
        threading.Thread(target=_watch, args=(lifeline,), daemon=True).start()
    forks.requests = socket.socket(fileno=requests)
    serve(connection)


class _Template:
    def __init__(self, listening: int, requests: int, lifeline: int, spawns: bool) -> None:
        self._listening, self._requests = socket.socket(fileno=listening), requests
        self._lifeline, self._spawns = lifeline, spawns
        self._reporting: dict[int, int] = {}  # By a fork's process ID.
        self._wanted: list[str] = []
        self._woken, self._waking = os.pipe()
        os.set_blocking(self._waking, False)
        signal.set_wakeup_fd(self._waking)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        watched = [self._lifeline, self._woken, self._listening.fileno()]
        while True:
            ready = select.select(watched, [], [])[0]
            if self._lifeline in ready:
                return
            if self._woken in ready:
                os.read(self._woken, 1024)
                self._reap()
            if self._listening.fileno() in ready:
                request, descriptors, *_ = socket.recv_fds(self._listening, _MOST_REQUEST_BYTES, 3)
                if request == forks.FORK:
                    self._fork(*descriptors)
                else:  # Not now, since the job that asks may be timing something.
                    self._wanted += request.decode().split()

    def _report(self, pid: int, number: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._reporting[pid], forks.NUMBER.pack(number))

    def _reap(self) -> None:
        for pid in list(self._reporting):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
                self._report(pid, os.waitstatus_to_exitcode(ended[1]))
                os.close(self._reporting.pop(pid))

    def _fork(self, connection: int, lifeline: int, reporting: int) -> None:
        if self._wanted and not self._spawns:
            preload.load(self._wanted)
        self._wanted.clear()
        gc.freeze()  # A collection in the fork would touch, and so copy, every page.
        if not (pid := os.fork()):
            try:
                os.close(reporting)
                self._become_a_worker(connection, lifeline)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        with contextlib.suppress(OSError):  # Whichever of the two is first.
            os.setpgid(pid, pid)
        os.close(connection)
        os.close(lifeline)
        self._reporting[pid] = reporting
        self._report(pid, pid)

    def _become_a_worker(self, connection: int, lifeline: int) -> None:
        os.setpgid(0, 0)
        gc.enable()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._listening.close()
        for descriptor in (self._lifeline, self._woken, self._waking, *self._reporting.values()):
            os.close(descriptor)
        inherited = self._requests, connection, lifeline
        if not (self._spawns or preload.has_touched_a_gpu()):
            _work(*inherited)
        for descriptor in inherited:
            os.set_inheritable(descriptor, True)
        os.execv(sys.executable, command("worker", *inherited))


def command(role: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", "workbench.workers.template", role, *map(str, arguments)]


def main(role: str, *words: str) -> None:
    descriptors, spawns = [int(word) for word in words[:3]], SPAWN in words
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    if role == "worker":
        _work(*descriptors)
    listening, requests, lifeline = descriptors
    die_with_owner(lifeline)
    gc.disable()  # Imports leave little garbage, and looking for it takes an eighth of their time.
    if not spawns:
        import workbench.workers.worker  # noqa: F401

        pkgutil.resolve_name(words[3])()
        preload.start(words[4:])
    _Template(listening, requests, lifeline, spawns).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
