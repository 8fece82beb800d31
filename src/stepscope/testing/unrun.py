"""Notices a FileCheck that is built and never run, which would otherwise be a test that cannot fail."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# The objects are held, so that a watcher reports them before their collection can.
_watchers: list[list[tuple[object, str, Callable[[], object]]]] = []


def expect_run(owner: object, file: str, line: int) -> Callable[[], object]:
    """Warns when `owner` is collected, unless the returned function has been called by then."""
    complaint = f"the FileCheck built at {file}:{line} was never run: end the chain with .run(subject)"
    dismiss = weakref.finalize(owner, warnings.warn_explicit, complaint, RuntimeWarning, file, line).detach
    if _watchers:
        _watchers[-1].append((owner, complaint, dismiss))
    return dismiss


@contextmanager
def watching() -> Iterator[list[str]]:
    """Yields a list, which after the block has a message for each FileCheck that it built and did not run."""
    complaints: list[str] = []
    _watchers.append([])
    try:
        yield complaints
    finally:
        complaints += [complaint for _, complaint, dismiss in _watchers.pop() if dismiss()]
