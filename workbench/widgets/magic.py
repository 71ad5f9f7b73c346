"""`%%kernel [op] [function]`: runs a cell, and gives its function to every widget."""

import ast
import hashlib
import linecache
import re
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError

from workbench.candidates import cells
from workbench.candidates.cells import CellKernel
from workbench.candidates.snapshot import Chunk
from workbench.core.declarations import declared
from workbench.widgets.cell_runs import DEFINITION, follow_cells, running_cell


def _last_launcher(cell: str) -> str | None:
    """The last plain function. A cell that does not parse still has a name to go under."""
    try:
        functions = [node for node in ast.parse(cell).body if isinstance(node, ast.FunctionDef)]
    except SyntaxError:
        return next(reversed(DEFINITION.findall(cell)), None)
    plain = [f for f in functions if not any("jit" in ast.unparse(d) for d in f.decorator_list)]
    return next((function.name for function in reversed(plain or functions)), None)


def _needs_the_device(error: BaseException) -> bool:
    vendors = {package for device in declared().values() for package in device.packages}
    if isinstance(error, ImportError):
        return (error.name or "").partition(".")[0] in vendors
    return bool(re.search("active drivers|CUDA|NVIDIA", str(error)))


def _require_known(op: str, name: str, namespace: dict[str, Any]) -> None:
    """One of our ops, the layer of an open Lab, or a reference that the notebook holds."""
    layers = {listener.op for listener in [*cells.listeners] if listener.op}
    if op in layers or (op != name and callable(namespace.get(op))):
        return
    from layerops.collectives.entry import NAME
    from layerops.dispatch.registry import OPS, unknown

    if op not in (known := sorted({*OPS, NAME, *layers})):
        own = "For a layer of your own, first define its reference or open its Lab, or name no op."
        raise UsageError(f"{unknown('op', op, known)}\n{own}")


def _withdraw(reason: str, is_outdated: Callable[[cells.CellKernel], bool]) -> None:
    for kernel in filter(is_outdated, cells.kernels.values()):
        kernel.withdrawn = reason


def load_ipython_extension(shell: Any) -> None:
    def kernel(line: str, cell: str) -> None:
        """%%kernel [op] [function]. The function is the cell's last, unless you name one."""
        op, name, *extra = [*line.split(), None, None]
        name, namespace, cell_id = name or _last_launcher(cell), shell.user_ns, running_cell(shell)

        def is_from_here(older: cells.CellKernel) -> bool:
            return cell_id is not None and older.cell_id == cell_id

        try:
            if any(extra) or not name:
                raise UsageError("write `%%kernel op` above a cell that defines a function")
            if op:
                _require_known(op, name, namespace)
        except UsageError as error:
            reason, names = f"its cell did not run: {error}", (name, _last_launcher(cell))
            _withdraw(reason, lambda k: k.name in names or is_from_here(k))
            raise
        _withdraw(f"its cell is now for {op}", lambda k: is_from_here(k) and not k.is_for(op))

        text = f"\n{cell}"  # The magic itself is line 1.
        filename = f"<cell {name} {hashlib.sha256(cell.encode()).hexdigest()[:6]}>"
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
        failure = None
        namespace.pop(name, None)  # An older version must not stand in for one that fails to load.
        try:
            exec(compile(text, filename, "exec", dont_inherit=True), namespace)
        except BaseException as error:  # After an interrupt too, the older version is outdated.
            failure = error
        if failure and _needs_the_device(failure):
            namespace[name], failure = name, None  # As a candidate, a name stands for its cell.
            print(f"{name} needs a device that is not here, so it will run only in a worker.")
        cells.publish(CellKernel(name, op, Chunk(cell, filename, 2), namespace, cell_id))
        if failure:
            raise failure
        if name not in namespace:
            raise UsageError(f"this cell defines no {name}")

    shell.register_magic_function(kernel, "cell")
    follow_cells(shell)
