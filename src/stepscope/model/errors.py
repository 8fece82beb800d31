"""The failures that users can cause and mend. Anything else is a bug."""

from collections.abc import Iterator
from contextlib import contextmanager


class StepscopeError(Exception):
    """The base of every error that stepscope raises on purpose. Its text is meant for the user."""


class UsageError(StepscopeError):
    """An option, a selection or a query that cannot be carried out."""


class FileError(StepscopeError):
    """A file that cannot be read or written, and why."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class NotATraceError(FileError):
    """A readable file that holds something else. Directories are full of these, so searches pass over them."""


def cause_of(error: OSError) -> str:
    """The system's own words, without the number and the path that `str` adds."""
    text = error.strerror or str(error) or type(error).__name__
    return text[0].lower() + text[1:]


@contextmanager
def file_errors(path: str, *, writing: bool = False) -> Iterator[None]:
    """Turns the system's errors into a FileError about `path`."""
    try:
        yield
    except OSError as error:
        raise FileError(path, f"cannot write it: {cause_of(error)}" if writing else cause_of(error)) from error


class PluginError(StepscopeError):
    """Another package's code failed."""
