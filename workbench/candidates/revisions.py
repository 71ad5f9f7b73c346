"""A candidate in a git checkout, as it was at another revision."""

import contextlib
import io
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from workbench.candidates.bundle import freeze_file, imported_files
from workbench.candidates.snapshot import Snapshot
from workbench.core.errors import UsageError
from workbench.core.files import git
from workbench.core.tracebacks import is_users_file


@contextlib.contextmanager
def at_revision(snapshot: Snapshot, revision: str) -> Iterator[Snapshot]:
    """With all that it imports from the checkout. Its files last until the block ends."""
    if not (snapshot.path and is_users_file(snapshot.path)):
        raise UsageError("against= needs a 'file.py:function' of yours in a git checkout")
    path = Path(snapshot.path).resolve()
    top = git(path.parent, ["rev-parse", "--show-toplevel"], f"{path} is not in a git checkout")
    root = Path(top.decode().rstrip("\n")).resolve()
    unknown = f"git does not know {revision!r}; in CI, fetch the history too"
    tree = git(root, ["rev-parse", "--verify", "--end-of-options", revision + "^{tree}"], unknown)
    archive = git(root, ["archive", tree.decode().strip()], unknown)
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder, [each for each in tar if each.isfile()], filter="data")

        def then(now: str) -> str:
            resolved = Path(now).resolve()
            is_tracked = resolved.is_relative_to(root) and is_users_file(f"{now}/")
            return str(Path(folder).resolve() / resolved.relative_to(root)) if is_tracked else now

        if not Path(file := then(str(path))).exists():
            raise UsageError(f"{path.relative_to(root)} is not in {revision}")
        earlier = freeze_file(f"{file}:{snapshot.name}")
        text, search_path = earlier.files[file], tuple(map(then, snapshot.search_path))
        files = imported_files(text, earlier.package, search_path) | {file: text}
        yield replace(earlier, files=files, search_path=search_path)
