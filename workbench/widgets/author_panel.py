"""The candidate's source: a watched file, or an editable copy of an implementation."""

import itertools
import tokenize
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ipywidgets import HTML, Dropdown, Text, Textarea

from workbench.core.errors import UsageError
from workbench.core.files import write_atomically
from workbench.jobs.entries import Job, copy_source
from workbench.views import html
from workbench.widgets.parts import Panel, labelled, row, show_if
from workbench.workers import pool


@dataclass
class Draft:
    """The text of one file in the editor, which never overwrites a change made elsewhere."""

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


class AuthorPanel(Panel):
    """The editor always holds the file that is checked. Each file keeps its own unsaved edits."""

    _draft: Draft | None = None

    def build(self) -> Sequence[Any]:
        self._drafts: dict[Path, Draft] = {}
        self.origin = labelled(Dropdown, "Start from", 190)
        self.address = labelled(Text, "or watch", 300, placeholder="my_kernel.py:function")
        self.editor = Textarea(layout={"width": "98%", "height": "360px"})
        self.editor.add_class("workbench-editor")
        self.saver, self.listing = self.button("Save and check", self.save), HTML()
        self.loader, self.set_aside = self.button("Load the file", self.load), HTML()
        self.editor.observe(self.guarded(self._on_typing), "value")
        self.on("implementations", self._list_origins)
        self.on("snapshot edits", self._draw)
        copy = self.button("Open a copy", lambda: self.start_from(self.origin.value))
        watch = self.button("Watch", lambda: self.watch(self.address.value.strip()))
        top, below = row(self.origin, copy, self.address, watch), row(self.saver, self.loader)
        return [top, self.listing, self.editor, below, self.set_aside]

    def _list_origins(self) -> None:
        names = reversed(self.session.implementations or ("reference",))
        self.origin.options = [name for name in names if name != "compiled"]

    def watch(self, address: str) -> None:
        """Check "file.py:function" now, and whenever it or a file that it imports is saved."""
        if ":" not in address:
            raise UsageError("give the file and its function, as my_kernel.py:function")
        self.session.add(address)

    def start_from(self, implementation: str) -> Path:
        """Copy an implementation to a new file in the current folder, and watch it."""
        layer = self.session.layer
        source: str | None
        if not layer.reference:
            self.session.cancel()  # It may hold the worker for long, and is about to be stale.
            source = pool.run(Job(copy_source, self.session.where(), (layer.name, implementation)))
        elif not (source := layer.reference.source):
            raise UsageError(f"{layer.name} has no standalone source to copy")
        names = (Path(f"my_{layer.name}{f'_{n}' * (n > 1)}.py") for n in itertools.count(1))
        path = next(name for name in names if not name.exists())
        with path.open("x", encoding="utf-8") as file:
            file.write(source)
        self.watch(f"{path}:{layer.name}")
        return path

    def save(self) -> None:
        with self.session.lock:
            self._open_draft().save()
            self._draw()
            self.session.start()

    def load(self) -> None:
        """Take the file as it is now. Unsaved edits stay below the editor, to copy from."""
        with self.session.lock:
            self._open_draft().load()
            self._draw()
            self.session.error = None

    def _open_draft(self) -> Draft:
        if self._draft is None:
            raise UsageError("this candidate is not a file; edit its cell, or open a copy")
        return self._draft

    def _on_typing(self) -> None:
        with self.session.lock:
            if self._draft:
                self._draft.text = self.editor.value
            self._draw_remarks()

    def _draw(self) -> None:
        entry, self._draft = self.session.candidates.get(self.session.candidate), None
        if entry and entry.path:
            path = Path(entry.path).resolve()
            self._draft = self._drafts.setdefault(path, Draft(path))
            if not self._draft.has_edits:
                self._draft.load()
        self.editor.value = self._draft.text if self._draft else ""
        show_if(self._draft, self.editor, self.saver, self.loader)
        self._draw_remarks()

    def _draw_remarks(self) -> None:
        draft, snapshot = self._draft, self.session.snapshot
        is_unsaved = bool(draft and draft.has_edits)
        (self.editor.add_class if is_unsaved else self.editor.remove_class)("workbench-unsaved")
        words = [
            f"{other.path.name} has unsaved edits, which come back when you choose it again."
            for other in self._drafts.values()
            if other.has_edits and other is not draft
        ]
        if draft and is_unsaved:
            words.append(f"Editing {draft.path.name}; the verdict is for the file as last saved.")
        elif draft:
            words.append(f"Editing {draft.path.name}; saving it in any editor checks it again.")
        source = snapshot.source if snapshot and not draft else None
        self.listing.value = html.panel(html.remarks(words), html.code(source or ""))
        texts = draft.set_aside if draft else ()
        self.set_aside.value = html.panel(
            *(html.folded("your text before the file was loaded", html.code(t)) for t in texts)
        )
