"""Passes on what a worker prints, up to a limit."""

import codecs
import os
import sys
from typing import IO

_SHOWN_CHARACTERS = 20_000


class Output:
    """One job's standard output and error."""

    def __init__(self, echo: bool = True, limit: float = _SHOWN_CHARACTERS) -> None:
        self.text = ""
        self.tail = ""  # The latest standard error, where a crash leaves its stack.
        self._echo = echo
        self.limit = limit
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder("replace") for name in ("stdout", "stderr")}

    def drain(self, name: str, pipe: IO[bytes], show: bool = True) -> None:
        try:
            text = self._decoders[name].decode(os.read(pipe.fileno(), 1 << 16))
        except BlockingIOError:
            return
        if name == "stderr":
            self.tail = (self.tail + text)[-20_000:]
        if show:
            self.add(name, text)

    def add(self, name: str, text: str) -> None:
        if len(self.text) > self.limit:
            return
        if len(self.text) + len(text) > self.limit:
            text = text[: int(self.limit) - len(self.text)] + "\n[further output is dropped]\n"
        self.text += text
        self.show(name, text)

    def show(self, name: str, text: str) -> None:
        if self._echo:
            print(text, end="", file=getattr(sys, name), flush=True)
