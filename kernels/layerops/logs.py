"""How production says that it has left something out after an error, and goes on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@cache
def warn_once(message: str) -> None:
    """Logged, since a warning can be set to raise."""
    logging.getLogger("layerops").warning("layerops: %s", message)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


@contextmanager
def left_out_on_error(what: object) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        warn_once(f"{what} is left out ({summary(error)})")


@contextmanager
def building() -> Iterator[None]:
    """Marks an error as the compiler's or the loader's. It keeps its type, which callers go by."""
    try:
        yield
    except Exception as error:
        vars(error)["is_from_building"] = True
        raise
