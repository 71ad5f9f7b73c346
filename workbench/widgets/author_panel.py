"""The candidate's source: a watched file, or an editable copy of an implementation."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ipywidgets import HTML, Dropdown, Text, Textarea

from workbench.candidates.local_files import read_source
from workbench.errors import UsageError
from workbench.shipping.destination import write_atomically
from workbench.views import html
from workbench.widgets.parts import Panel, labelled, row


class AuthorPanel(Panel):
    _path: str | None = None
    _loaded = ""  # The file's text when the editor last took it.

    def build(self) -> Sequence[Any]:
        is_own = self.session.layer.reference
        self.origin = labelled(
            Dropdown,
            "Start from",
            190,
            options=["reference"] if is_own else ["triton", "numba", "reference"],
        )
        self.address = labelled(Text, "or watch", 300, placeholder="my_kernel.py:function")
        self.editor = Textarea(layout={"width": "98%", "height": "360px"}).add_class(
            "workbench-editor"
        )
        self.saver, self.listing = self.button("Save and check", self.save), HTML()
        self.on("snapshot", self._draw)
        copy = self.button("Open a copy", lambda: self.start_from(self.origin.value))
        watch = self.button("Watch", lambda: self.watch(self.address.value.strip()))
        return [row(self.origin, copy, self.address, watch), self.listing, self.editor, self.saver]

    def watch(self, address: str) -> None:
        """Check "file.py:function" now, and whenever it or a file that it imports is saved."""
        if ":" not in address:
            raise UsageError("give the file and its function, as my_kernel.py:function")
        self.session.add(address)

    def start_from(self, implementation: str) -> Path:
        """Copy an implementation to a new file in the current folder, and watch it."""
        layer = self.session.layer
        if not layer.reference:
            request = (layer.name, implementation)
            self.session.cancel()  # It may hold the worker for long, and is about to be stale.
            source = self.session.ask_worker("workbench.candidates.copies:source_of", request)
        elif not (source := layer.reference.source):
            raise UsageError(f"{layer.name} has no standalone source to copy")
        names = (Path(f"my_{layer.name}{f'_{n}' * (n > 1)}.py") for n in itertools.count(1))
        path = next(name for name in names if not name.exists())
        with path.open("x", encoding="utf-8") as file:
            file.write(source)
        self.watch(f"{path}:{layer.name}")
        return path

    def save(self) -> None:
        if self._path is None:
            raise UsageError("this candidate is not a file; edit its cell, or open a copy")
        if Path(self._path).exists() and read_source(self._path) != self._loaded:
            raise UsageError(
                f"{self._path} has changed since the editor read it, so nothing was saved; "
                "copy your edits, then empty the editor and press Run again to load the file"
            )
        write_atomically(Path(self._path), self.editor.value.encode())
        self._loaded = self.editor.value
        self.session.refresh()

    def _draw(self) -> None:
        snapshot, chosen = self.session.snapshot, self.session.candidates[self.session.candidate]
        path = snapshot.path if snapshot and isinstance(chosen, str) else None
        has_edits = self.editor.value not in (self._loaded, "")
        if path and not has_edits:
            self._path, self._loaded = path, snapshot.source
            self.editor.value = self._loaded
        elif not has_edits:
            self._path = None
        for part in (self.editor, self.saver):
            part.layout.display = None if self._path else "none"
        source = snapshot.source if snapshot and not self._path else None
        words = (
            f"Editing {Path(self._path).name}; a save from any editor checks it again."
            if self._path
            else ""
        )
        self.listing.value = html.panel(html.remarks([words]), html.code(source or ""))
