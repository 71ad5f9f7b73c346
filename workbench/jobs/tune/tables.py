"""Adds winners to tuning tables. Each version of a kernel's source has a table of its own."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.core.errors import UsageError
from workbench.core.files import require_format, write_atomically
from workbench.jobs.promote.destination import FORMATS, Destination, as_json, read_json

_KEYS = ("hardware", "dtypes", "sizes")


def _stored(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    table = read_json(path)
    require_format(path, table.get("format"), FORMATS["tuning"])
    winners = table.get("winners")
    if not isinstance(winners, list) or not all(
        isinstance(winner, dict) and winner.keys() >= {*_KEYS, "parameters"} for winner in winners
    ):
        raise UsageError(f"{path} is not a tuning table; fix or remove it, and save again")
    return table


def add_winners(
    home: Destination, op: str, kernel: str, digest: str, winners: Iterable[dict[str, Any]]
) -> Path:
    table = {"format": FORMATS["tuning"], "op": op, "kernel": kernel, "digest": digest}
    first, own = (home.folder / f"{op}.{kernel}{n}.tuning.json" for n in ("", f".{digest[:12]}"))
    with home.locked():
        path, stored = own, _stored(own)
        if stored is None and ((found := _stored(first)) or table).get("digest") == digest:
            path, stored = first, found
        ours = ({key: winner[key] for key in (*_KEYS, "parameters")} for winner in winners)
        every = (*(stored["winners"] if stored else ()), *ours)
        merged = {str([winner[key] for key in _KEYS]): winner for winner in every}
        write_atomically(path, as_json(table | {"winners": [*merged.values()]}))
    return path
