"""Temporary things that need a name, and that go however the process ends."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from stepscope import _native

# A line on its input dismisses it. The input's end without one means that its parent is dead.
_SWEEPER = b'read -r _ || command -p rm -rf -- "$0" 2>/dev/null'

_paths: set[bytes] = set()
_lock = threading.RLock()


@contextmanager
def temporary(path: str) -> Iterator[str]:
    """Whatever the block makes at `path`, a new name, is removed after it, even if the process is killed."""
    whole = os.fsencode(os.path.abspath(path))
    with ExitStack() as stack:
        stack.callback(_list, whole, is_doomed=False)
        _list(whole, is_doomed=True)
        with suppress(OSError):  # without a shell, only SIGKILL leaves it behind
            stack.enter_context(_swept(whole))
        stack.callback(_remove, whole)
        yield path


@contextmanager
def temporary_folder() -> Iterator[str]:
    import tempfile

    with temporary(os.path.join(tempfile.gettempdir(), f"stepscope-{os.urandom(8).hex()}")) as folder:
        os.mkdir(folder, 0o700)
        yield folder


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For a few quick calls that belong together. A signal ends the command line after them. It does not nest."""
    _native.hold_signals()
    try:
        yield
    finally:
        _native.release_signals()


def _list(path: bytes, *, is_doomed: bool) -> None:
    with _lock:
        (_paths.add if is_doomed else _paths.discard)(path)
        _native.remove_on_signal([*_paths])


@contextmanager
def _swept(path: bytes) -> Iterator[None]:
    reading, writing = os.pipe()
    with open(reading, "rb", 0), open(writing, "wb", 0) as lifeline:
        actions = [(os.POSIX_SPAWN_DUP2, reading, 0)]
        # In a group of its own, so that a signal for the whole job spares it.
        sweeper = os.posix_spawn("/bin/sh", [b"sh", b"-c", _SWEEPER, path], {}, file_actions=actions, setpgroup=0)
        try:
            yield
        finally:
            with suppress(OSError):
                lifeline.write(b"\n")
                os.waitpid(sweeper, 0)


def _remove(path: bytes) -> None:
    if os.path.isdir(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)
