"""What every report has: a status, and a form as strict JSON."""

import dataclasses
import inspect
import json
import math
from abc import ABC, abstractmethod
from typing import Any, Literal

from workbench.core.case import Case

Status = Literal["passed", "failed", "could_not_run"]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def to_plain(value: Any) -> Any:
    """Dicts, lists and scalars. JSON has no NaN or infinity, so those become strings."""
    if isinstance(value, Case):
        return str(value)
    if dataclasses.is_dataclass(value):
        names = [name for name, _ in inspect.getmembers(type(value), lambda m: type(m) is property)]
        names += [field.name for field in dataclasses.fields(value)]
        return {name: to_plain(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class Report(ABC):
    @property
    @abstractmethod
    def status(self) -> Status: ...

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.passed

    def assert_passed(self) -> None:
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        return to_plain(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)
