"""Triton's disk cache, made so that a fault in it costs only a compilation."""

import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

from layerops.logs import warn_once

_DIGEST = ".sha256"


def _digest_of(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest().encode()


def _is_whole(path: str) -> bool:
    try:
        return Path(path + _DIGEST).read_bytes() == _digest_of(path)
    except OSError:
        return False


class _CheckedCache(FileCacheManager):
    """A driver can crash on a damaged binary, so each file has its digest beside it."""

    cache_dir: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().__init__(*args, **kwargs)
        except OSError as error:
            self._move_aside(error)

    def has_file(self, filename: str) -> bool:
        return _is_whole(str(Path(self.cache_dir, filename)))

    def get_group(self, filename: str) -> dict[str, str] | None:
        if not (group := super().get_group(filename)):
            return None
        # Older versions of Triton leave a missing file out of its group.
        saved = [str(path.with_suffix("")) for path in Path(self.cache_dir).glob(f"*{_DIGEST}")]
        return group if all(map(_is_whole, {*group.values(), *saved})) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        try:
            return self._put_with_digest(data, filename)
        except OSError as error:
            self._move_aside(error)
            return self._put_with_digest(data, filename)

    def _put_with_digest(self, data: Any, filename: str) -> str:
        path = super().put(data, filename)
        super().put(_digest_of(path), filename + _DIGEST)
        return path

    def _move_aside(self, error: OSError) -> None:
        """Triton reads back what it compiles, so that has to go somewhere."""
        warn_once(f"cannot write Triton's cache in {knobs.cache.dir} ({error.strerror})")
        self.cache_dir = tempfile.mkdtemp(prefix="layerops-")
        weakref.finalize(self, shutil.rmtree, self.cache_dir, ignore_errors=True)


@contextmanager
def checked_cache() -> Iterator[None]:
    """Only inside the block, and only if the program has no cache manager of its own."""
    if knobs.cache.manager_class is not None:
        yield
        return
    knobs.cache.manager_class = _CheckedCache
    try:
        yield
    finally:
        del knobs.cache.manager_class
