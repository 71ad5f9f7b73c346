"""Numba's disk cache, made so that a fault in it costs only a compilation."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import Any

from numba.core.caching import FunctionCache, NullCache
from numba.core.serialize import dumps

from layerops.logs import summary, warn_once


class _CheckedFiles:
    """LLVM crashes on damaged machine code, so an entry holds its digest.

    It holds its key too, since processes that write one index at once can mix up their entries.
    """

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def save(self, key: Any, data: Any) -> None:
        content = dumps(data)
        self._files.save(key, (key, hashlib.sha256(content).digest(), content))

    def load(self, key: Any) -> Any:
        if (entry := self._files.load(key)) is None:
            return None
        own_key, digest, content = entry
        if own_key != key or hashlib.sha256(content).digest() != digest:
            raise ValueError("an entry is not what was saved")
        return pickle.loads(content)


class _Cache(FunctionCache):
    _cache_file: Any

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(self._cache_file)

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except Exception as error:
            return self._start_afresh("read", error)

    def save_overload(self, *args: Any) -> None:
        try:
            super().save_overload(*args)
        except Exception as error:
            self._start_afresh("write", error)

    def _start_afresh(self, verb: str, error: Exception) -> None:
        cause = getattr(error, "strerror", None) or summary(error)
        warn_once(f"cannot {verb} Numba's cache in {self.cache_path} ({cause}); compiling instead")
        with contextlib.suppress(OSError):
            self.flush()  # Numba saves nothing while the index is damaged.


def cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _Cache(function)
    except (RuntimeError, OSError):
        warn_once("Numba has no folder to cache kernels in; set NUMBA_CACHE_DIR to give it one")
        return NullCache()
