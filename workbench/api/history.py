"""Every run of a widget, with its source, in one SQLite file that notebooks may share."""

import base64
import contextlib
import dataclasses
import difflib
import json
import os
import sqlite3
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from workbench.api.bench import BenchReport
from workbench.api.check import CheckReport
from workbench.candidates.snapshot import Attribute, Chunk, Snapshot
from workbench.core.errors import UsageError
from workbench.core.files import require_format
from workbench.views import bench_summary, check_summary

FORMAT = 1
_MOST_PICKLED_BYTES = 64 * 2**20
_SCHEMA = (
    "CREATE TABLE sources (digest TEXT PRIMARY KEY, snapshot TEXT NOT NULL, pickled BLOB)",
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY, time TEXT NOT NULL, kind TEXT NOT NULL, op TEXT NOT NULL,
        candidate TEXT NOT NULL, digest TEXT NOT NULL REFERENCES sources, target TEXT NOT NULL,
        status TEXT NOT NULL, summary TEXT NOT NULL, versions TEXT NOT NULL, report TEXT NOT NULL
    )""",
    "CREATE INDEX runs_by_op ON runs (op, id)",
    f"PRAGMA user_version = {FORMAT}",
)


@dataclass(frozen=True)
class Run:
    id: int
    time: str
    kind: str  # "check" or "bench".
    op: str
    candidate: str
    digest: str
    target: str
    status: str
    summary: str
    versions: str
    report: str  # As text.

    @property
    def is_partial(self) -> bool:
        """It passed less than a full check."""
        return self.status == "passed" and check_summary.PARTIAL in self.summary


class History:
    """At `path`, else at $WORKBENCH_HISTORY, else at .workbench/history.sqlite."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        default = os.environ.get("WORKBENCH_HISTORY") or ".workbench/history.sqlite"
        self.path = Path(path or default).expanduser().absolute()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(self.path, timeout=30)) as database, database:
                database.execute("BEGIN IMMEDIATE")
                [(stored,)] = database.execute("PRAGMA user_version")
                require_format(self.path, stored, FORMAT)
                for statement in () if stored else _SCHEMA:
                    database.execute(statement)
                yield database
        except (sqlite3.Error, OSError) as error:
            fix = "set WORKBENCH_HISTORY to another file"
            raise UsageError(f"cannot use the history {self.path}: {error}; {fix}") from None

    def add(self, snapshot: Snapshot, report: CheckReport | BenchReport) -> int:
        if isinstance(report, CheckReport):
            kind, headline, verdict = "check", check_summary.headline(report), report
        else:
            kind, headline, verdict = "bench", bench_summary.headline(report), report.check
        summary, versions = check_summary.qualified(headline, verdict), verdict.versions
        now = datetime.now(UTC).isoformat(timespec="seconds")
        run = (now, kind, report.op, snapshot.name, snapshot.digest, report.target, report.status)
        with self._transaction() as database:
            source = (snapshot.digest, *_stored(snapshot))
            database.execute("INSERT OR IGNORE INTO sources VALUES (?, ?, ?)", source)
            row = (*run, summary, json.dumps(versions), str(report))
            added = database.execute(f"INSERT INTO runs VALUES (NULL{', ?' * 10})", row)
        return added.lastrowid or 0

    def _runs(self, condition: str, *values: Any, limit: int = 1) -> list[Run]:
        with self._transaction() as database:
            query = f"SELECT * FROM runs WHERE {condition} ORDER BY id DESC LIMIT ?"
            return [Run(*row) for row in database.execute(query, (*values, limit))]

    def runs(self, op: str | None = None, limit: int = -1) -> list[Run]:
        """The newest first."""
        return self._runs("op = coalesce(?, op)", op, limit=limit)

    def run(self, number: int) -> Run:
        if not (found := self._runs("id = ?", number)):
            raise UsageError(f"{self.path} has no run {number}")
        return found[0]

    def snapshot(self, number: int) -> Snapshot:
        """That run's candidate, to check, time or promote again."""
        digest = self.run(number).digest
        with self._transaction() as database:
            query = "SELECT snapshot, pickled FROM sources WHERE digest = ?"
            [(text, pickled)] = database.execute(query, (digest,))
        fields = json.loads(text)
        if not (fields["chunks"] or fields["implementation"] or pickled):
            raise UsageError(f"the candidate of run {number} was too large to keep")
        fields["chunks"] = tuple(Chunk(**chunk) for chunk in fields["chunks"])
        for name in ("parameters", "as_imported"):
            fields[name] = tuple(map(tuple, fields.get(name, ())))
        fields["attributes"] = tuple(
            Attribute(module, name, base64.b64decode(value))
            for module, name, value in fields.get("attributes", ())
        )
        fields["search_path"] = tuple(fields["search_path"])
        return Snapshot(**fields, pickled=pickled)

    def before(self, number: int) -> Run | None:
        """A run of this candidate's previous version on this target: of the same kind, if any."""
        run = self.run(number)
        same = "id < ? AND (op, candidate, target) = (?, ?, ?)"
        key = (number, run.op, run.candidate, run.target)
        if not (earlier := self._runs(f"{same} AND digest != ?", *key, run.digest)):
            return None
        alike = self._runs(f"{same} AND (digest, kind) = (?, ?)", *key, earlier[0].digest, run.kind)
        return (alike or earlier)[0]

    def changes(self, old: int, new: int) -> str:
        """The edit between two runs, as a unified diff. Their helper files count."""
        before, after = (_text(self.snapshot(number)).splitlines() for number in (old, new))
        return "\n".join(
            difflib.unified_diff(before, after, f"run {old}", f"run {new}", lineterm="")
        )


def _stored(snapshot: Snapshot) -> tuple[str, bytes | None]:
    """Its fields as JSON, and its pickle. One that is too large is not kept in part."""
    pickles = (snapshot.pickled or b"", *(each.pickled for each in snapshot.attributes))
    if sum(map(len, pickles)) > _MOST_PICKLED_BYTES:
        snapshot = Snapshot(snapshot.name)
    fields = dataclasses.asdict(snapshot)
    fields["attributes"] = [
        (each.module, each.name, base64.b64encode(each.pickled).decode())
        for each in snapshot.attributes
    ]
    for name in ("attributes", "as_imported"):  # An older version may share the file.
        if not fields[name]:
            del fields[name]
    pickled = fields.pop("pickled")
    return json.dumps(fields), pickled


def _text(snapshot: Snapshot) -> str:
    own = {chunk.filename for chunk in snapshot.chunks}
    helpers = (
        f"# {path}\n{text}" for path, text in sorted(snapshot.files.items()) if path not in own
    )
    held = (f"# {each} in memory: {zlib.crc32(each.pickled):08x}" for each in snapshot.attributes)
    return "\n".join([snapshot.source or "", *helpers, *held])
