"""Writes a pytest test that shows a failure again."""

import base64
import pickle
import re
import textwrap
import zlib
from typing import Any

from workbench.candidates.snapshot import Snapshot
from workbench.checking.report import Failure
from workbench.checking.request import CheckRequest
from workbench.devices.declarations import declared
from workbench.devices.targets import Target

_MOST_EMBEDDED_BYTES = 20 * 2**20


class _Module:
    def __init__(self) -> None:
        self.imports = {"workbench"}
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
        """By its address if it has one, so that the test passes once the file is mended."""
        if snapshot.implementation:
            return repr(snapshot.name)
        if snapshot.path and snapshot.source:
            return repr(f"{snapshot.path}:{snapshot.name}")
        if snapshot.source and may_inline:
            self.definitions.append(snapshot.source)
            return snapshot.name
        return self.frozen(role, snapshot)


def reproducing_test(request: CheckRequest, target: Target, failure: Failure) -> str:
    layer, candidate, module = request.layer, request.candidate, _Module()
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
    imports = "".join(f"import {each}\n" for each in sorted(module.imports))
    return "\n\n".join([imports, *module.definitions, test])
