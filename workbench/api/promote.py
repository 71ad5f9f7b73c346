"""`promote`: checks a candidate exhaustively, then writes it where production finds it."""

import io
import re
import threading
import tokenize
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from workbench.api.check import CheckReport, check
from workbench.candidates.capture import Candidate, freeze
from workbench.candidates.op_ref import OpRef
from workbench.candidates.snapshot import Chunk, Snapshot
from workbench.core.case import Case, Cases, parse_cases
from workbench.core.declarations import FakeDevice
from workbench.core.errors import CouldNotRun, UsageError
from workbench.core.reports.shipping import PromotionData
from workbench.core.targets import Target
from workbench.jobs import target_choice
from workbench.jobs.entries import Job, gather_facts
from workbench.jobs.promote.change import Change, Neighbours
from workbench.jobs.promote.destination import FORMATS, Destination, destination
from workbench.jobs.requests import CheckRequest
from workbench.views import text
from workbench.workers import pool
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
{checks}"""
_CHECK = '    workbench.check({op}, kernel, target="{target}"{options}).assert_passed()\n'
_OWN_LAYER = """\
    layer = address("{package}.{reference}", "{op}")
    args, kwargs = torch.load(Path(__file__).with_name("{stem}.example"), weights_only=False)
"""


@dataclass(repr=False)
class Promotion(PromotionData):
    check: CheckReport
    __repr__ = text.promotion_text

    def __post_init__(self) -> None:
        self._change: Change | None = None

    @property
    def is_ready(self) -> bool:
        return bool(self._change) and not self.is_written and not self.reason

    def propose(self, change: Change) -> None:
        self._change, self.paths = change, list(map(str, change.files))
        self.diff, self.reason = change.diff, change.conflict()
        self.covered = change.manifest["covered"]
        self.chips = [chip["name"] for chip in change.manifest["chips"]]

    def write(self) -> None:
        """Until the manifest lands, production runs what it ran before."""
        if self._change and self.is_ready:
            self.reason = self._change.write()
            self.is_written = not self.reason


def _encoded(snapshot: Snapshot) -> bytes:
    """As its coding line says, if it has one."""
    source = snapshot.source or ""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(source.encode("ascii", "replace")).readline)
    return source.encode(encoding)


def _test(
    home: Destination, layer: OpRef, manifest: dict[str, Any], cases: tuple[Case, ...] | None
) -> bytes:
    stem, _, name = manifest["kernel"].partition(":")
    words = {"package": home.package, "stem": stem, "name": name}
    imports, setup, op, example = "", "", f'"{layer.name}"', ""
    if layer.reference:
        imports, op = "from pathlib import Path\n\nimport torch\n", "layer"
        setup = _OWN_LAYER.format(**words, reference=f"{layer.name}__reference", op=layer.name)
        example = ", example=args, kwargs=kwargs"
    checks = "".join(
        _CHECK.format(op=op, target=manifest["checked_on"], options=example + each)
        for each in ["", *([f", cases={list(map(str, cases))}"] if cases else [])]
    )
    return _TEST.format(**words, imports=imports, setup=setup, checks=checks).encode()


def _as_shipped(snapshot: Snapshot, stem: str, home: Destination) -> Snapshot:
    """Alone in its new module, so that what is checked is what production will import."""
    if not (source := snapshot.source):
        raise UsageError(
            f"{snapshot.name} has no standalone source to promote; "
            "write it as a function, in a %%kernel cell or a file"
        )
    if _IMPORTS_WORKBENCH.search(source):
        raise UsageError(f"{snapshot.name} imports workbench, which production must not need")
    path, module = str(home.folder / f"{stem}.py"), f"{home.package}.__candidate__"
    alone = Snapshot(snapshot.name, chunks=(Chunk(source, path),), module=module, path=path)
    return replace(alone, files={path: source}, search_path=(str(home.root),))


def plan_promotion(
    op: Candidate | OpRef,
    candidate: Candidate,
    *,
    into: str | None = None,
    target: str | FakeDevice | Target | None = None,
    example: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    cases: Cases = None,
    timeout: float = pool.DEFAULT_TIMEOUT,
    on_result: Callable[[CheckReport], None] | None = None,
    cancel: threading.Event | None = None,
) -> Promotion:
    """Runs the check and works out the change. Nothing is written until `.write()`."""
    where, home = target_choice.resolve(target), destination(into)
    if where.name == "meta":
        raise UsageError("the target 'meta' checks no values, so a kernel cannot be promoted on it")
    try:
        layer, snapshot = OpRef.of(op, example, kwargs), freeze(candidate)
    except CouldNotRun as reason:
        raise UsageError(str(reason)) from None
    stem, further = f"{layer.name}__{snapshot.name}__{where.family}", parse_cases(cases)
    kernel = _as_shipped(snapshot, stem, home)
    shipped = {"kernel": kernel}
    if layer.reference:
        shipped["reference"] = _as_shipped(layer.reference, f"{layer.name}__reference", home)
        layer = OpRef(layer.name, shipped["reference"], layer.example)
    options: dict[str, Any] = {"timeout": timeout, "on_result": on_result, "cancel": cancel}
    verdicts = []
    for chosen in [None, *([further] if further else [])]:
        verdict = check(layer, kernel, target=target, exhaustive=True, cases=chosen, **options)
        if not verdict.passed:
            why = "it does not pass the exhaustive check as a standalone module"
            return Promotion(verdict, reason=why)
        verdicts.append(verdict)

    verdict = verdicts[0]
    passed = tuple(result.case for each in verdicts for result in each.with_status("passed"))
    request = CheckRequest(layer, kernel, cases=passed)
    facts = pool.run(Job(gather_facts, where, request, output=Output(False)))
    tests = {home.tests / f"{stem}.example": facts.pop("example")} if layer.reference else {}
    manifest = {
        "format": FORMATS["kernel"],
        "op": layer.name,
        "kernel": f"{stem}:{kernel.name}",
        "digest": kernel.source_digest,
        **facts,
        "checked_on": verdict.target,
        "ran_on_real_hardware": not where.is_fake,
        "hardware": verdict.ran_on,
        "versions": verdict.versions,
    }
    if layer.reference:
        manifest["reference"] = f"{layer.name}__reference:{layer.name}"
        manifest["reference_digest"] = layer.reference.source_digest
    tests[home.tests / f"test_{stem}.py"] = _test(home, layer, manifest, further)
    sources = {key: _encoded(each) for key, each in shipped.items()}
    neighbours = Neighbours(home, manifest)
    manifest["chips"] = neighbours.chips()
    promotion = Promotion(verdict, notes=list(neighbours.notes()))
    promotion.propose(Change(neighbours, sources, tests))
    return promotion


def _show(diff: str) -> bool:
    print(diff)
    return True


def promote(
    op: Candidate | OpRef,
    candidate: Candidate,
    *,
    confirm: Callable[[str], bool] = _show,
    **options: Any,
) -> Promotion:
    """Check exhaustively, show the diff, and write the kernel with a test, if `confirm` agrees.

    The options are `into` (a package), `target`, `example`, `kwargs`, `timeout`, and `cases` to
    check as well, so that production takes them too.
    """
    promotion = plan_promotion(op, candidate, **options)
    if promotion.is_ready and confirm("\n".join([promotion.diff, *promotion.notes])):
        promotion.write()
    return promotion
