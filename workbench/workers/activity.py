"""What a job is doing, kept in shared memory: a message for each step would wake the parent."""

import itertools
import mmap
import os
import pickle
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_BYTES = 2**16
_HEADER = struct.Struct("II")  # Its length and checksum, since it may be read as it is written.


@dataclass(frozen=True)
class Activity:
    """The parent needs it to explain a crash or a hang."""

    description: str
    case: Any = None
    is_candidate: bool = False
    ranks: Sequence[tuple[str, int | None]] = ()  # Those yet to answer, with their process IDs.


class ActivityFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "activity"
        with self.path.open("a+b") as file:
            file.write(bytes(_BYTES - file.tell()))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), _BYTES)
        self._steps, self._seen = itertools.count(), b""

    def write(self, activity: Activity) -> None:
        data = pickle.dumps((os.getpid(), next(self._steps), activity))
        self._memory[: _HEADER.size + len(data)] = _HEADER.pack(len(data), zlib.crc32(data)) + data

    def news(self) -> Activity | None:
        """The latest, if there has been another step since the last call."""
        size, checksum = _HEADER.unpack_from(self._memory)
        data = self._memory[_HEADER.size : _HEADER.size + size]
        if data == self._seen or zlib.crc32(data) != checksum:
            return None
        self._seen = data
        return pickle.loads(data)[2]

    def close(self) -> None:
        self._memory.close()
