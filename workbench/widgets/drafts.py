"""The text of one file in the editor, which never overwrites a change made elsewhere."""

import tokenize
from dataclasses import dataclass, field
from pathlib import Path

from workbench.core.errors import UsageError
from workbench.core.files import write_atomically


@dataclass
class Draft:
    path: Path
    text: str = ""
    set_aside: list[str] = field(default_factory=list)  # Edits that loading the file replaced.
    _loaded: str = ""  # The file's text when the editor last took it.

    @property
    def has_edits(self) -> bool:
        return self.text != self._loaded

    def _read(self) -> tuple[str | None, str, str]:
        """The text, if it can be read, with its encoding and line ending."""
        try:
            with tokenize.open(self.path) as file:
                return file.read(), file.encoding, "\r\n" if file.newlines == "\r\n" else "\n"
        except (OSError, SyntaxError, UnicodeDecodeError):
            return None, "utf-8", "\n"

    def load(self) -> None:
        self.set_aside += [self.text] * self.has_edits
        self.text = self._loaded = self._read()[0] or ""

    def save(self) -> None:
        text, encoding, newline = self._read()
        if text is None and self.path.exists():
            raise UsageError(f"{self.path} cannot be read as Python source, so nothing was saved")
        if text not in (None, self._loaded, self.text):
            raise UsageError(
                f"{self.path} has changed since the editor read it, so nothing was saved; "
                'press "Load the file", which keeps your text below the editor to copy from'
            )
        try:
            if text != self.text:
                write_atomically(self.path, self.text.replace("\n", newline).encode(encoding))
        except (OSError, UnicodeEncodeError) as error:
            raise UsageError(f"cannot write {self.path}: {error}") from None
        self._loaded = self.text
