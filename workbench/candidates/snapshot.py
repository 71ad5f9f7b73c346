"""A candidate, frozen: all that a worker needs to rebuild it."""

import hashlib
import pickle
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Chunk:
    """Top-level statements, and where they stood, so that errors show the user's own lines."""

    text: str
    filename: str = "<snapshot>"
    line: int = 1


@dataclass(frozen=True)
class Snapshot:
    """One of three: an `implementation`'s name; `chunks` of source that define `name`; a pickle."""

    name: str
    implementation: bool = False
    chunks: tuple[Chunk, ...] = ()
    pickled: bytes | None = None
    files: dict[str, str] = field(default_factory=dict)  # The user's cells and modules it reaches.
    search_path: tuple[str, ...] = ()
    module: str = "__candidate__"
    path: str | None = None  # The file that defines `name`, if one does.

    @property
    def source(self) -> str | None:
        """A standalone module that defines the candidate, unless it travels as a pickle."""
        return (
            "\n\n\n".join(c.text.strip("\n") for c in self.chunks) + "\n" if self.chunks else None
        )

    @cached_property
    def digest(self) -> str:
        contents = (self.name, self.chunks, self.pickled, sorted(self.files.items()))
        return hashlib.sha256(pickle.dumps(contents)).hexdigest()
