"""The actor on a node. It keeps the same warm workers as a local process, and relays their jobs.

So a kernel's crash costs a worker and is a result, and only a lost node takes the actor with it.
"""

import contextlib
import pickle
import queue
import threading
from dataclasses import replace
from typing import Any

from workbench.workers import local, protocol
from workbench.workers.cluster import versions
from workbench.workers.job import Job
from workbench.workers.output import Output

PRINTED = "printed"
_POLL_SECONDS = 0.1
Message = tuple[str, Any]


class _RelayedOutput(Output):
    def __init__(self, limit: float, outbox: "queue.SimpleQueue[Message]") -> None:
        super().__init__(limit=limit)
        self._outbox = outbox

    def show(self, name: str, text: str) -> None:
        self._outbox.put((PRINTED, (name, text)))


class Host:
    def greet(self) -> dict[str, str]:
        return versions.of_a_worker()

    def start(self, pickled: bytes) -> None:
        job, limit = pickle.loads(pickled)
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._cancel = threading.Event()
        job = replace(
            job,
            on_event=lambda event: self._outbox.put((protocol.EVENT, event)),
            cancel=self._cancel,
            output=_RelayedOutput(limit, self._outbox),
            read_line=self._read_line,
        )
        threading.Thread(target=self._run, args=(job,), daemon=True).start()

    def _run(self, job: Job) -> None:
        try:
            self._outbox.put((protocol.DONE, local.run(job)))
        except BaseException as error:
            self._outbox.put((protocol.RAISED, error))

    def _read_line(self) -> str:
        self._outbox.put((protocol.READ_LINE, None))
        return self._lines.get()

    def poll(self, is_cancelled: bool, line: str | None) -> bytes:
        """The messages since the last call. Ray's client mode has no streams, so we are asked."""
        if is_cancelled:
            self._cancel.set()
        if line is not None:
            self._lines.put(line)
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self._outbox.get(timeout=_POLL_SECONDS))
            while True:
                messages.append(self._outbox.get_nowait())
        return pickle.dumps(messages)
