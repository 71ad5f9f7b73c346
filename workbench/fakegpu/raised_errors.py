"""What a device raises into the candidate's code is the call's outcome, even if it is caught."""

import contextlib
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, NoReturn

from workbench.core.errors import CouldNotRun, Declined, KernelFault
from workbench.core.tracebacks import describe, is_users_file

_OUTCOMES = (Exception, SystemExit, KernelFault, CouldNotRun, Declined)  # Not an interruption.


class RaisedErrors:
    """Those of one call. `explain` raises a KernelFault or CouldNotRun for an error it knows."""

    def __init__(self, explain: Callable[[Exception], None]) -> None:
        self._explain = explain
        self._errors: list[tuple[BaseException, bool]] = []

    @contextlib.contextmanager
    def kept(self, is_probed: bool = False) -> Iterator[None]:
        """`is_probed` is for calls that installed libraries try, to learn what the machine has."""
        try:
            yield
        except BaseException as error:
            self._errors.append((error, is_probed))
            raise

    def keeping(self, function: Callable[..., Any], is_probed: bool = False) -> Callable[..., Any]:
        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with self.kept(is_probed):
                return function(*args, **kwargs)

        return run

    def throw(self, error: BaseException, is_probed: bool = False) -> NoReturn:
        with self.kept(is_probed):
            raise error

    def excuse(self, error: BaseException) -> None:
        self._errors = [kept for kept in self._errors if kept[0] is not error]

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """Ends with the first error, of which all that follows may be a consequence."""
        self._errors = []
        try:
            yield
        except _OUTCOMES as last:
            self._raise_first(last)
            raise
        else:
            self._raise_first(None)
        finally:
            self._errors = []

    def _raise_first(self, last: BaseException | None) -> None:
        for error, is_probed in self._errors:
            if error is last:
                return
            filename, line = _where_caught(error)
            if is_probed and not is_users_file(filename):
                continue
            caught = f"\nthis was caught at {filename}, line {line}, which does not excuse it"
            if last and not is_users_file(filename):  # A library passed it on as another error.
                caught = ""
            try:
                if isinstance(error, Exception):
                    self._explain(error)
                    raise KernelFault("raised", describe(error))
                raise error
            except KernelFault as fault:
                raise KernelFault(fault.kind, f"{fault}{caught}", fault.program) from None
            except CouldNotRun as reason:
                raise CouldNotRun(f"{reason}{caught}") from None


def _where_caught(error: BaseException) -> tuple[str, int]:
    """A traceback starts at the last frame that its error reached."""
    assert error.__traceback__
    return error.__traceback__.tb_frame.f_code.co_filename, error.__traceback__.tb_lineno
