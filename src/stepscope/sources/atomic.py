"""Writing a file so that its name never shows half of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

PARTIAL_SUFFIX = ".stepscope-partial"


@contextmanager
def replacing(path: str, *, durable: bool = True, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only if the block succeeds.

    On Linux it has no name until then, so even a killed process leaves nothing behind.
    """
    folder = os.path.dirname(path) or "."
    partial = os.path.join(folder, f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    unnamed = _open_unnamed(folder, mode)
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode) if unnamed is None else unnamed
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(descriptor)
            if unnamed is not None:
                _give_name(descriptor, partial)
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise


def _open_unnamed(folder: str, mode: int) -> int | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(folder, os.O_RDWR | os.O_TMPFILE, mode)
    return None


def _give_name(descriptor: int, path: str) -> None:
    try:
        # Any directory descriptor makes Python call linkat, the only call that follows this link.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)
    except OSError:
        with open(path, "xb") as copy:
            while chunk := os.pread(descriptor, 1 << 20, copy.tell()):
                copy.write(chunk)
