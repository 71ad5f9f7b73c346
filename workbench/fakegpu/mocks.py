"""Stand-ins for a vendor's packages. They take any call, and refuse to be used as a value."""

import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from workbench.core.errors import CouldNotRun
from workbench.core.tracebacks import users_line
from workbench.fakegpu.raised_errors import RaisedErrors


@dataclass
class Vendor:
    """An import finder and loader for every module under `packages`."""

    packages: tuple[str, ...]
    answers: Mapping[str, Any]
    record: Callable[[str], None]
    errors: RaisedErrors

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        is_ours = any(f"{name}.".startswith(f"{package}.") for package in self.packages)
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> "Mock":
        return Mock(spec.name, self)

    def exec_module(self, module: "Mock") -> None:
        pass


class Mock(types.ModuleType):
    """A module, a function, a class or a call's result: a vendor's name may be any of them."""

    def __init__(self, name: str, vendor: Vendor) -> None:
        super().__init__(name)
        self.__vendor = vendor

    def __getattr__(self, name: str) -> "Mock":
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return Mock(f"{self.__name__}.{name}", self.__vendor)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name, vendor = self.__name__, self.__vendor
        vendor.record(name)
        answer = vendor.answers.get(name, Mock(f"{name}()", vendor))
        return answer(*args, **kwargs) if callable(answer) and name in vendor.answers else answer

    def __enter__(self) -> "Mock":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return ()

    def __hash__(self) -> int:
        return id(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [item for arg in given if isinstance(arg, list | tuple) for item in arg]
        next(value for value in given if isinstance(value, Mock))._used_as_a_value()

    def _used_as_a_value(self, *_: object) -> NoReturn:
        reason = (
            f"{self.__name__} is a mock, and it was used as a value{users_line()}; "
            "give the call an answer in a workbench.FakeDevice, or run on the real device"
        )
        self.__vendor.errors.throw(CouldNotRun(reason))


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OTHER_USES = "bool int float index len iter getitem contains neg eq ne lt le gt ge array".split()  # noqa: SIM905
for _use in (*_OTHER_USES, *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(Mock, f"__{_use}__", Mock._used_as_a_value)
