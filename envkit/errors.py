"""The one error that users see."""


class EnvkitError(Exception):
    """envkit could not do the job. The command line prints the message and exits 2."""


class InputError(EnvkitError):
    """A file that cannot be used: which one, where, and why."""

    def __init__(self, file: object, cause: str, line: int | None = None) -> None:
        super().__init__(f"{file}:{line}: {cause}" if line else f"{file}: {cause}")
        self.cause = cause
