"""The worker process: runs its parent's jobs, one at a time, on one target."""

import contextlib
import faulthandler
import fcntl
import os
import pkgutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from workbench.errors import CouldNotRun, UsageError
from workbench.workers import protocol
from workbench.workers.channel import Channel


def _die_with_parent(lifeline: int) -> None:
    """The parent never writes to this pipe, and the system closes it however the parent ends."""
    if sys.platform == "linux":
        # The kernel itself kills the group, so this works while native code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        with contextlib.suppress(OSError):  # When memory runs out, lose this and not the notebook.
            Path("/proc/self/oom_score_adj").write_text("1000")

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    descriptor, lifeline = map(int, sys.argv[1:])
    for inherited in (descriptor, lifeline):
        os.set_inheritable(inherited, False)
    _die_with_parent(lifeline)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    connection = Connection(descriptor)
    channel = Channel(connection)

    from workbench.devices.opening import open_device

    device = None
    while True:
        tag, payload = connection.recv()
        if tag != protocol.JOB:
            continue
        job, target, request, folder = payload
        try:
            os.chdir(folder)
            device = device or open_device(target, channel)
            outcome = protocol.DONE, pkgutil.resolve_name(job)(request, device, channel)
        except protocol.Cancelled:
            outcome = protocol.CANCELLED, None
        except (UsageError, CouldNotRun) as error:
            outcome = protocol.RAISED, error
        except Exception:
            channel.is_spoiled = True
            outcome = protocol.RAISED, CouldNotRun(f"the worker failed:\n{traceback.format_exc()}")
        if channel.is_spoiled:
            channel.send(protocol.SPOILED)
        channel.send(*outcome)


if __name__ == "__main__":
    main()
