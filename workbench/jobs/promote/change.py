"""What a promotion changes, and an order of writes that is safe wherever it stops."""

import difflib
import hashlib
import re
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from workbench.core.files import content_of, is_committed, require_format, write_atomically
from workbench.core.targets import Target
from workbench.jobs.promote.destination import FORMATS, Destination, as_json

_SAME_CHECK = ("digest", "reference_digest", "call", "dtypes", "covered")
_STAGED = re.compile(rb"__[0-9a-f]{12}(?=:)")


def _diff(path: Path, before: bytes, after: bytes) -> str:
    if path.suffix == ".example":
        return f"+++ {path}\n(the example's tensors, {len(after):,} bytes)\n" * (before != after)
    old, new = (each.decode(errors="replace").splitlines() for each in (before, after))
    lines = difflib.unified_diff(old, new, str(path), str(path), lineterm="")
    return "".join(f"{line}\n" for line in lines)


class Neighbours:
    """The files beside a new manifest. In format 1, NVIDIA's and AMD's manifests shared a name."""

    def __init__(self, home: Destination, manifest: dict[str, Any]) -> None:
        self.home, self.manifest = home, manifest
        self.path = self._path(manifest)
        found = home.documents(manifest["op"], "kernel")
        require_format(self.path, found.get(self.path, {}).get("format"), FORMATS["kernel"])
        found = {path: each for path, each in found.items() if "checked_on" in each}
        self._replaced = {p: each for p, each in found.items() if self._path(each) == self.path}
        self._others = {p: each for p, each in found.items() if p not in self._replaced}

    def _path(self, manifest: dict[str, Any]) -> Path:
        family = Target(str(manifest["checked_on"])).family
        return self.home.folder / f"{self.manifest['op']}.{family}.kernel.json"

    def chips(self) -> list[dict[str, Any]]:
        """Those of earlier checks still count, for the same source and the same calls."""
        earlier = (
            chip
            for each in self._replaced.values()
            if all(each.get(key) == self.manifest.get(key) for key in _SAME_CHECK)
            for chip in each.get("chips", ())
        )
        return list({chip["name"]: chip for chip in (*earlier, *self.manifest["chips"])}.values())

    def superseded(self) -> list[Path]:
        """The manifests that it replaces, under an earlier name."""
        return [path for path in self._replaced if path != self.path]

    def _reference_digest(self, other: dict[str, Any]) -> str | None:
        """Format 1 did not record it, and so was checked against the one that is there now."""
        path = self.home.folder / f"{str(other.get('reference')).partition(':')[0]}.py"
        if "reference_digest" in other or not path.exists():
            return other.get("reference_digest")
        return hashlib.sha256(decode_source(path.read_bytes()).encode()).hexdigest()

    def kept(self) -> dict[Path, tuple[Path, bytes]]:
        """Other devices' manifests that must move or change: by new path, the old one and bytes."""
        kept = {}
        for path, other in self._others.items():
            content, digest = other, self._reference_digest(other)
            if digest != self.manifest.get("reference_digest"):
                content = other | {"reference_digest": digest}
            if path != self.path and content != other:
                kept[path] = path, as_json(content)
            elif path == self.path and not self._path(other).exists():
                kept[self._path(other)] = path, as_json(content)
        return kept

    def notes(self) -> Iterator[str]:
        """What production loses by it."""
        manifest, name = self.manifest, self.manifest["kernel"].partition(":")[2]
        names = {name, *(str(m.get("kernel")).partition(":")[2] for m in self._replaced.values())}
        tables = self.home.documents(manifest["op"], "tuning")
        tuned = {p.name: (t.get("kernel"), t.get("digest")) for p, t in tables.items()}
        others = [file for file, (kernel, _) in tuned.items() if kernel in names]
        if others and (name, manifest["digest"]) not in tuned.values():
            yield (
                f"This source runs untuned: the tuning in {', '.join(others)} is for other "
                "source. Tune it again, and save the best configs."
            )
        chips = [chip["name"] for chip in self.chips()]
        for each in self._replaced.values():
            before = [chip["name"] for chip in each.get("chips", ())]
            lost = [chip for chip in before if chip not in chips]
            if chips and "chips" not in each and each["checked_on"] != manifest["checked_on"]:
                lost = [each["checked_on"]]
            if lost:
                yield f"The kernel that it replaces was checked on {', '.join(lost)}; this was not."
        for path, other in self._others.items():
            if self._reference_digest(other) != manifest.get("reference_digest"):
                yield (
                    f"The kernel of {path.name} was checked against another reference, "
                    "and is left out until it is promoted again."
                )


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
        self._shown = {path: content_of(path) for path in self.files}

    def _path(self, address: str) -> Path:
        return self.home.folder / f"{address.partition(':')[0]}.py"

    @property
    def diff(self) -> str:
        return "".join(_diff(p, self._shown[p] or b"", new or b"") for p, new in self.files.items())

    def conflict(self) -> str:
        """Why writing would lose something, if it would."""
        copied = {origin for origin, _ in self.kept.values()}
        for path, content in self.files.items():
            now = content_of(path)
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
            if content_of(path) not in (None, source):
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
                if content == content_of(path):
                    continue
                # Bytecode counts as fresh for a source of the same size, from the same second.
                for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                    compiled.unlink(missing_ok=True)
                if content is None:
                    path.unlink()
                else:
                    write_atomically(path, content)
        return ""
