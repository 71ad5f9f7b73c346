"""`%%kernel [op] [function]`: runs a cell, and offers its function to every widget."""

import ast
import hashlib
import linecache
import re
from typing import Any

from IPython.core.error import UsageError

from workbench.candidates import cells
from workbench.candidates.freezing import freeze_value, from_reach
from workbench.candidates.reach import NoSource, Reach
from workbench.candidates.snapshot import Chunk, Snapshot
from workbench.devices.declarations import declared


def _last_launcher(cell: str) -> str | None:
    """The last plain function. A cell that does not parse still has a name to go under."""
    try:
        functions = [node for node in ast.parse(cell).body if isinstance(node, ast.FunctionDef)]
    except SyntaxError:
        return next(reversed(re.findall(r"^def\s+(\w+)", cell, re.MULTILINE)), None)
    plain = [f for f in functions if not any("jit" in ast.unparse(d) for d in f.decorator_list)]
    return next((function.name for function in reversed(plain or functions)), None)


def _needs_the_device(error: Exception) -> bool:
    vendors = {package for device in declared().values() for package in device.packages}
    if isinstance(error, ImportError):
        return (error.name or "").partition(".")[0] in vendors
    return bool(re.search("active drivers|CUDA|NVIDIA", str(error)))


def _snapshot(name: str, chunk: Chunk, text: str, namespace: dict[str, Any]) -> Snapshot:
    reach = Reach(namespace)
    reach.files[chunk.filename] = text
    try:
        reach.add_chunk(chunk)
    except SyntaxError:
        reach.chunks.append(chunk)
    except NoSource:
        if name in namespace:
            return freeze_value(namespace[name], name)
        reach.chunks.append(chunk)
    return from_reach(name, reach)


def load_ipython_extension(shell: Any) -> None:
    def kernel(line: str, cell: str) -> None:
        """%%kernel [op] [function]. The function is the cell's last, unless you name one."""
        op, name, *extra = [*line.split(), None, None]
        if any(extra) or not (name := name or _last_launcher(cell)):
            raise UsageError("write `%%kernel op` above a cell that defines the kernel's function")
        text = f"\n{cell}"  # The magic itself is line 1.
        filename = f"<cell {name} {hashlib.sha256(cell.encode()).hexdigest()[:6]}>"
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
        namespace, failure = shell.user_ns, None
        namespace.pop(name, None)  # An older version must not stand in for one that fails to load.
        try:
            exec(compile(text, filename, "exec", dont_inherit=True), namespace)
        except Exception as error:
            failure = error
        snapshot = _snapshot(name, Chunk(cell, filename, 2), text, namespace)
        cells.publish(snapshot, op)
        if failure and not _needs_the_device(failure):
            raise failure
        if failure:
            namespace[name] = snapshot
            print(f"{name} needs a device that is not here, so it will run only in a worker.")
        elif name not in namespace:
            raise UsageError(f"this cell defines no {name}")

    shell.register_magic_function(kernel, "cell")
