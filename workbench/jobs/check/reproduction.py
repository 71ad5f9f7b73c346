"""Writes a pytest test that shows a failure again."""

import base64
import os
import pickle
import re
import textwrap
import zlib
from typing import Any

from workbench.candidates import scripts
from workbench.candidates.snapshot import Snapshot
from workbench.core.declarations import declared
from workbench.core.reports.check import Failure
from workbench.core.targets import Target
from workbench.jobs.requests import CheckRequest

_MOST_EMBEDDED_BYTES = 20 * 2**20


class _Module:
    def __init__(self, has_settings: bool) -> None:
        """With `has_settings`, the user's modules were not as their files would make them."""
        self.has_settings = has_settings
        self.imports = {"workbench"}
        self.folders: list[str] = []
        self.definitions: list[str] = []

    def frozen(self, name: str, value: Any) -> str:
        self.imports |= {"base64", "pickle", "zlib"}
        encoded = base64.b64encode(zlib.compress(pickle.dumps(value), 1)).decode()
        lines = "\n".join(encoded[at : at + 96] for at in range(0, len(encoded), 96))
        self.definitions.append(
            f'{name} = pickle.loads(zlib.decompress(base64.b64decode("""\n{lines}\n""")))\n'
        )
        return name

    def kernel(self, role: str, snapshot: Snapshot, may_inline: bool = True) -> str:
        """By its address if it has one, so that the test passes once the file is fixed."""
        if snapshot.implementation:
            return repr(snapshot.name)
        if not snapshot.source or (self.has_settings and snapshot.attributes):
            return self.frozen(role, snapshot)
        if scripts.has_address(snapshot):
            home = os.path.dirname(snapshot.path or "")
            self.folders += (each for each in scripts.import_roots(snapshot) if each != home)
            return repr(f"{snapshot.path}:{snapshot.name}")
        if not may_inline or scripts.has_relative_imports(snapshot.source):
            return self.frozen(role, snapshot)
        self.folders += scripts.import_roots(snapshot)
        self.definitions.append(scripts.as_a_library(snapshot.source)[1])
        return snapshot.name

    def text(self, test: str) -> str:
        imports = sorted(self.imports | {"sys"} if self.folders else self.imports)
        path = f"\nsys.path[:0] = {[*dict.fromkeys(self.folders)]!r}\n" * bool(self.folders)
        header = "".join(f"import {each}\n" for each in imports) + path
        return "\n\n".join([header, *self.definitions, test])


def reproducing_test(
    request: CheckRequest, target: Target, failure: Failure, has_settings: bool
) -> str:
    layer, candidate, module = request.layer, request.candidate, _Module(has_settings)
    pickles = [part.pickled or b"" for part in (candidate, layer.reference, layer.example) if part]
    if sum(map(len, pickles)) > _MOST_EMBEDDED_BYTES:
        return (
            f"# Too large to embed. Repeat your call with cases=[{str(failure.smallest.case)!r}]\n"
        )
    arguments = [repr(layer.name), module.kernel("CANDIDATE", candidate)]
    if layer.reference:
        arguments[0] = module.kernel("REFERENCE", layer.reference, layer.name != candidate.name)
        arguments.append(f"example={module.frozen('EXAMPLE', layer.example)}")
    is_undeclared = target.declaration and target.declaration not in declared().values()
    arguments.append(
        f"target=workbench.{target.declaration}" if is_undeclared else f"target={target.name!r}"
    )
    arguments += [f"cluster={target.cluster!r}"] if target.cluster else []
    arguments += [f"world_size={layer.world_size}"] if layer.world_size else []
    if failure.is_repeatable:
        arguments.append(f"cases=[{str(failure.smallest.case)!r}]")
    else:
        arguments += [f"seed={request.seed}", f"dtypes={request.dtypes}"]
        arguments += [f"cases={list(map(str, request.cases))}"] if request.cases else []
    arguments += [f"{flag}=True" for flag in ("backward", "exhaustive") if getattr(request, flag)]

    call = textwrap.indent("".join(f"{argument},\n" for argument in arguments), " " * 8)
    name = re.sub(r"\W", "", candidate.name)
    test = f"def test_{name}():\n    workbench.check(\n{call}    ).assert_passed()\n"
    return module.text(test)
