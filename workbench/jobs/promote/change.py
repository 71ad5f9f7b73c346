"""A promotion's writes, in an order that leaves production whole wherever they stop."""

import difflib
import hashlib
import re
from pathlib import Path

from workbench.core.files import is_committed, write_atomically
from workbench.jobs.promote.destination import as_json
from workbench.jobs.promote.neighbours import Neighbours

_STAGED = re.compile(rb"__[0-9a-f]{12}(?=:)")


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _diff(path: Path, before: bytes, after: bytes) -> str:
    if path.suffix == ".example":
        return f"+++ {path}\n(the example's tensors, {len(after):,} bytes)\n" * (before != after)
    old, new = (each.decode(errors="replace").splitlines() for each in (before, after))
    lines = difflib.unified_diff(old, new, str(path), str(path), lineterm="")
    return "".join(f"{line}\n" for line in lines)


class Change:
    """`sources` are by the key of the manifest that names each: "kernel" or "reference"."""

    def __init__(self, neighbours: Neighbours, sources: dict[str, bytes], tests: dict[Path, bytes]):
        self.home, self.manifest = neighbours.home, neighbours.manifest
        self.manifest_path, self.sources, self.tests = neighbours.path, sources, tests
        self.kept, self.superseded = neighbours.kept(), neighbours.superseded()
        self.files: dict[Path, bytes | None] = {
            **{path: content for path, (_, content) in self.kept.items()},
            **{self._path(self.manifest[key]): source for key, source in self.sources.items()},
            **self.tests,
            self.manifest_path: as_json(self.manifest),
            **dict.fromkeys(self.superseded),
        }
        self._shown = {path: _content(path) for path in self.files}

    def _path(self, address: str) -> Path:
        return self.home.folder / f"{address.partition(':')[0]}.py"

    @property
    def diff(self) -> str:
        return "".join(_diff(p, self._shown[p] or b"", new or b"") for p, new in self.files.items())

    def conflict(self) -> str:
        """Why writing would lose something, if it would."""
        copied = {origin for origin, _ in self.kept.values()}
        for path, content in self.files.items():
            now = _content(path)
            # An interrupted run of this very change may have left its manifest on the staged files.
            if now is None or content in (now, _STAGED.sub(b"", now)):
                continue
            if path not in copied and not is_committed(path):
                return f"{path} holds work that is not committed; commit it or remove it"
            if now != self._shown[path]:
                return f"{path} has changed since the diff was made; promote again"
        return ""

    def _steps(self) -> list[tuple[Path, bytes | None]]:
        """No source changes under a manifest that names it: that first moves to a staged copy."""
        interim, first, then, staged = dict(self.manifest), [], [], []
        for key, source in self.sources.items():
            suffix = hashlib.sha256(source).hexdigest()[:12]
            path, address = self._path(interim[key]), interim[key].replace(":", f"__{suffix}:")
            staged.append(self._path(address))
            if _content(path) not in (None, source):
                interim[key] = address
                then.append((path, source))
            first.append((self._path(interim[key]), source))
        return [
            *((path, content) for path, (_, content) in self.kept.items()),
            *first,
            *self.tests.items(),
            (self.manifest_path, as_json(interim)),
            *((path, None) for path in self.superseded),
            *then,
            (self.manifest_path, as_json(self.manifest)),
            *((path, None) for path in staged),
        ]

    def write(self) -> str:
        """Gives the conflict instead, if there is one."""
        with self.home.locked():
            if conflict := self.conflict():
                return conflict
            for path, content in self._steps():
                if content == _content(path):
                    continue
                # Bytecode counts as fresh for a source of the same size, from the same second.
                for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                    compiled.unlink(missing_ok=True)
                if content is None:
                    path.unlink()
                else:
                    write_atomically(path, content)
        return ""
