"""A candidate, frozen: all that a worker needs to rebuild it."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Chunk:
    """Top-level statements, and where they stood, so that errors show the user's own lines."""

    text: str
    filename: str = "<snapshot>"
    line: int = 1


@dataclass(frozen=True)
class Attribute:
    """Of one of the user's modules, as their process holds it. `name` may be "Class.name"."""

    module: str  # Empty for the candidate's own source.
    name: str
    pickled: bytes

    def __str__(self) -> str:
        return f"{self.module}.{self.name}".lstrip(".")


@dataclass(frozen=True)
class Snapshot:
    """The name of an `implementation`, or `chunks` of source that define `name`, or a pickle.

    Histories and generated tests store these fields, so none may be renamed.
    """

    name: str
    implementation: bool = False
    chunks: tuple[Chunk, ...] = ()
    pickled: bytes | None = None
    files: dict[str, str] = field(default_factory=dict)  # The user's cells and modules it uses.
    search_path: tuple[str, ...] = ()
    module: str = "__candidate__"
    path: str | None = None  # The file that defines `name`, if one does.
    parameters: tuple[tuple[str, Any], ...] = ()  # Keyword arguments for every call, when tuning.
    attributes: tuple[Attribute, ...] = ()
    # The earlier text of each file that was edited after the user's process imported it.
    as_imported: tuple[tuple[str, str], ...] = ()

    @property
    def source(self) -> str | None:
        """A standalone module that defines the candidate, unless it travels as a pickle."""
        if len(self.chunks) == 1:
            return self.chunks[0].text
        texts = [chunk.text.strip("\n") for chunk in self.chunks]
        return "\n\n\n".join(texts) + "\n" if texts else None

    @property
    def package(self) -> str:
        return self.module.rpartition(".")[0]

    def module_paths(self) -> dict[str, str]:
        """The file of each module that it imports, by any name that its folders give it."""
        paths = {}
        for folder in reversed(self.search_path):
            for file in self.files.keys() - {self.path}:
                if file.endswith(".py") and (path := Path(file)).is_relative_to(folder):
                    name = ".".join(path.relative_to(folder).with_suffix("").parts)
                    paths[name.removesuffix(".__init__")] = file
        return dict(sorted(paths.items()))

    def modules_only(self) -> "Snapshot":
        return Snapshot(self.name, files=self.files, search_path=self.search_path)

    @property
    def source_digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest() if self.source else ""

    @cached_property
    def digest(self) -> str:
        text = repr((self.name, self.chunks, sorted(self.files.items()), self.parameters))
        text += "".join(map(repr, self.attributes))
        return hashlib.sha256(text.encode() + (self.pickled or b"")).hexdigest()
