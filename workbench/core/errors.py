"""What can stop a job."""


class UsageError(ValueError):
    """The request itself is wrong: an unknown op or target, a missing device, a bad option."""


class MissingExtra(ModuleNotFoundError):
    def __init__(self, wanted: str, cause: ModuleNotFoundError) -> None:
        fix = "`workbench doctor` shows how to add it"
        super().__init__(
            f"{wanted} needs {cause.name}, which is not installed; {fix}", name=cause.name
        )


# The rest pass through a candidate's own `except Exception`, which must not hide them.


class CouldNotRun(BaseException):
    """There is no verdict: the candidate does not load, or does what cannot be emulated."""


class Declined(BaseException):
    """The candidate cannot be called this way, which is no fault: the case is skipped."""


class KernelFault(BaseException):
    """The candidate did something wrong, which fails the case before any value is compared."""

    def __init__(self, kind: str, message: str, program: tuple[int, ...] | None = None) -> None:
        super().__init__(message)
        self.kind, self.program = kind, program

    def __reduce__(self) -> tuple[object, ...]:
        return KernelFault, (self.kind, str(self), self.program)
