"""`promote`: checks a candidate exhaustively, then writes it where production finds it."""

import difflib
import json
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.candidates.freezing import Candidate, freeze
from workbench.candidates.snapshot import Chunk, Snapshot
from workbench.checking.api import check
from workbench.checking.report import CheckReport
from workbench.checking.request import CheckRequest, Layer
from workbench.devices.declarations import FakeDevice
from workbench.devices.targets import Target
from workbench.errors import CouldNotRun, UsageError
from workbench.reports import Report, Status
from workbench.shipping.destination import (
    FORMAT,
    Destination,
    destination,
    is_committed,
    write_atomically,
)
from workbench.workers import pool, targeting
from workbench.workers.output import Output

_IMPORTS_WORKBENCH = re.compile(r"^\s*(import|from)\s+workbench\b", re.MULTILINE)
_TEST = """\
from importlib.util import find_spec
{imports}
import workbench


def address(module, function):
    return f"{{find_spec(module).origin}}:{{function}}"


def test_{stem}():
{setup}    kernel = address("{package}.{stem}", "{name}")
    workbench.check({op}, kernel, target="{target}"{example}).assert_passed()
"""
_OWN_LAYER = """\
    layer = address("{package}.{reference}", "{op}")
    args, kwargs = torch.load(Path(__file__).with_name("{op}.example"))
"""


@dataclass(repr=False)
class Promotion(Report):
    """What would be written, and whether it has been."""

    check: CheckReport
    diff: str = ""
    paths: list[str] = field(default_factory=list)
    reason: str = ""
    is_written: bool = False

    def __post_init__(self) -> None:
        self._files: dict[Path, bytes] = {}

    @property
    def status(self) -> Status:
        return "passed" if self.is_written else "failed" if self.check.failure else "could_not_run"

    @property
    def is_ready(self) -> bool:
        return bool(self._files) and not self.is_written and not self.reason

    def propose(self, files: dict[Path, bytes]) -> None:
        self._files, self.paths = files, list(map(str, files))
        self.diff = "".join(_diff(path, content) for path, content in files.items())
        self._guard()

    def _guard(self) -> None:
        for path, content in self._files.items():
            if path.exists() and path.read_bytes() != content and not is_committed(path):
                self.reason = f"{path} holds work that is not committed; commit it or remove it"

    def write(self) -> None:
        """The manifest goes last: until it lands, production runs what it ran before."""
        self._guard()
        if self.is_ready:
            for path, content in self._files.items():
                write_atomically(path, content)
            self.is_written = True

    def __str__(self) -> str:
        from workbench.views.shipping import promotion_text

        return promotion_text(self)

    __repr__ = __str__


def _diff(path: Path, content: bytes) -> str:
    before = path.read_bytes() if path.exists() else b""
    if path.suffix == ".example":
        return f"+++ {path}\n(the example's tensors, {len(content):,} bytes)\n" * (
            before != content
        )
    old, new = (each.decode(errors="replace").splitlines() for each in (before, content))
    lines = difflib.unified_diff(old, new, str(path), str(path), lineterm="")
    return "".join(f"{line}\n" for line in lines)


def _as_shipped(snapshot: Snapshot, stem: str, home: Destination) -> Snapshot:
    """Alone in its new module, so that what is checked is what production will import."""
    if not (source := snapshot.source):
        raise UsageError(
            f"{snapshot.name} has no standalone source to promote; "
            "write it as a function, in a %%kernel cell or a file"
        )
    if _IMPORTS_WORKBENCH.search(source):
        raise UsageError(
            f"{snapshot.name}'s source imports workbench, which production must not need"
        )
    path = str(home.folder / f"{stem}.py")
    chunks, module = (Chunk(source, path),), f"{home.package}.__candidate__"
    return Snapshot(
        snapshot.name, False, chunks, None, {path: source}, (str(home.root),), module, path
    )


def plan_promotion(
    op: Candidate | Layer,
    candidate: Candidate,
    *,
    into: str | None = None,
    target: str | FakeDevice | Target | None = None,
    example: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = pool.DEFAULT_TIMEOUT,
    on_result: Callable[[CheckReport], None] | None = None,
    cancel: threading.Event | None = None,
) -> Promotion:
    """Runs the check and works out the change. Nothing is written until `.write()`."""
    where, home = targeting.resolve(target), destination(into)
    if where.name == "meta":
        raise UsageError("meta checks no values, so it cannot clear a kernel for production")
    try:
        layer, snapshot = Layer.of(op, example, kwargs), freeze(candidate)
    except CouldNotRun as reason:
        raise UsageError(str(reason)) from None
    family = where.name.removeprefix("fake:").partition(":")[0]
    stem = f"{layer.name}__{snapshot.name}__{family}"
    kernel = _as_shipped(snapshot, stem, home)
    shipped = [kernel]
    if layer.reference:
        shipped.append(_as_shipped(layer.reference, f"{layer.name}__reference", home))
        layer = Layer(layer.name, shipped[1], layer.example)
    options: dict[str, Any] = {"timeout": timeout, "on_result": on_result, "cancel": cancel}
    verdict = check(layer, kernel, target=target, exhaustive=True, **options)
    promotion = Promotion(verdict)
    if not verdict.passed:
        promotion.reason = "it does not pass the exhaustive check, alone in its new module"
        return promotion

    dtypes = tuple(dict.fromkeys(result.case.dtype for result in verdict.with_status("passed")))
    request = CheckRequest(layer, kernel, dtypes=dtypes)
    facts = pool.run(
        pool.Job("workbench.shipping.facts:gather", where, request, output=Output(False))
    )
    example_bytes = facts.pop("example", None)
    manifest = {
        "format": FORMAT,
        "op": layer.name,
        "kernel": f"{stem}:{kernel.name}",
        "digest": kernel.source_digest,
        **facts,
        "checked_on": verdict.target,
        "ran_on_real_hardware": not where.is_fake,
        "hardware": verdict.ran_on,
        "versions": verdict.versions,
    }
    files = {Path(each.path or ""): (each.source or "").encode() for each in shipped}
    words = {"package": home.package, "stem": stem, "name": kernel.name, "target": verdict.target}
    if layer.reference:
        reference = f"{layer.name}__reference"
        manifest["reference"] = f"{reference}:{layer.name}"
        files[home.tests / f"{layer.name}.example"] = example_bytes
        setup = _OWN_LAYER.format(**words, reference=reference, op=layer.name)
        words |= {
            "imports": "from pathlib import Path\n\nimport torch\n",
            "setup": setup,
            "op": "layer",
        }
        test = _TEST.format(**words, example=", example=args, kwargs=kwargs")
    else:
        test = _TEST.format(**words, imports="", setup="", op=f'"{layer.name}"', example="")
    files[home.tests / f"test_{stem}.py"] = test.encode()
    manifest_path = home.folder / f"{layer.name}.{facts['device']}.kernel.json"
    files[manifest_path] = (json.dumps(manifest, indent=1) + "\n").encode()
    promotion.propose(files)
    return promotion


def _show(diff: str) -> bool:
    print(diff)
    return True


def promote(
    op: Candidate | Layer,
    candidate: Candidate,
    *,
    confirm: Callable[[str], bool] = _show,
    **options: Any,
) -> Promotion:
    """Check exhaustively, show the diff, and write the kernel with a test, if `confirm` agrees.

    The options are `into` (a package), `target`, `example`, `kwargs` and `timeout`.
    """
    promotion = plan_promotion(op, candidate, **options)
    if promotion.is_ready and confirm(promotion.diff):
        promotion.write()
    return promotion
