"""Writes files atomically: a path never holds a half-written file."""

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import BinaryIO

from stepscope import _native
from stepscope.model.errors import FileError
from stepscope.model.message import say
from stepscope.sources.temporary import temporary_name, temporary_path

_SYNCED_AT_ONCE = 32 << 20


@contextmanager
def replacing(path: str, *, durable: bool = True, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only if the block succeeds."""
    with replacing_together([path], durable=durable, mode=mode) as [file]:
        yield file


def replacing_output(path: str) -> AbstractContextManager[BinaryIO]:
    """For a path that a user named: a link is followed, and a device or a pipe is never replaced."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileError(path, say("it exists, and is not a regular file"))
    return replacing(os.path.realpath(path))


@contextmanager
def replacing_together(paths: Sequence[str], *, durable: bool = True, mode: int = 0o666) -> Iterator[list[BinaryIO]]:
    """Files of which none takes its name until all are whole."""
    with ExitStack() as stack:
        drafts = [_PendingFile(os.path.dirname(path), mode, stack) for path in paths]
        for draft, path in zip(drafts, paths, strict=True):
            _keep_permissions(path, draft.file.fileno())
        yield [draft.file for draft in drafts]
        for draft in drafts:
            draft.finish(durable)
        with _signals_held():
            try:
                for draft in drafts:
                    draft.appear()
                for draft, path in zip(drafts, paths, strict=True):
                    os.replace(draft.path, path)
            except BaseException:
                for draft in drafts:
                    with suppress(OSError):
                        os.unlink(draft.path)
                raise


@contextmanager
def new_folder(path: str, names: Sequence[str]) -> Iterator[list[BinaryIO]]:
    """A folder that appears with all of its files, and only if the block succeeds."""
    parent, path = os.path.dirname(os.path.abspath(path)), os.path.abspath(path)
    with ExitStack() as stack:
        drafts = [_PendingFile(parent, 0o666, stack) for _ in names]
        yield [draft.file for draft in drafts]
        for draft in drafts:
            draft.finish(durable=True)
        with _signals_held(), temporary_path(parent) as partial:
            os.mkdir(partial)
            for draft, name in zip(drafts, names, strict=True):
                draft.move(os.path.join(partial, name))
            os.rename(partial, path)


def _keep_permissions(path: str, descriptor: int) -> None:
    """Gives a new file those of the one that it will replace, if there is one and the file system allows."""
    with suppress(OSError):
        earlier = os.stat(path)
        mode = earlier.st_mode & 0o777
        with suppress(OSError):  # only root can give a file away
            os.fchown(descriptor, earlier.st_uid, -1)
        try:
            os.fchown(descriptor, -1, earlier.st_gid)
        except OSError:
            mode &= ~0o070 | (mode & 0o007) << 3  # another group gets no more than everyone had
        os.fchmod(descriptor, mode)


@contextmanager
def _signals_held() -> Iterator[None]:
    """For a few quick calls that belong together. A signal ends the command line after them. It does not nest."""
    _native.hold_signals()
    try:
        yield
    finally:
        _native.release_signals()


class _PendingFile:
    """A file being written. Where Linux allows, it has no name until it is complete, so a crash leaves nothing."""

    def __init__(self, folder: str, mode: int, stack: ExitStack) -> None:
        descriptor = _open_unnamed(folder or ".", mode)
        self._has_name = descriptor is None
        self.path = stack.enter_context(temporary_path(folder)) if self._has_name else temporary_name(folder)
        if descriptor is None:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        self.file: BinaryIO = stack.enter_context(open(descriptor, "wb"))  # noqa: SIM115

    def finish(self, durable: bool) -> None:
        self.file.flush()
        if durable:
            _sync(self.file.fileno())
        if self._has_name:
            self.file.close()  # which is when a file server may first say that it is full

    def appear(self) -> None:
        if not self._has_name:
            _give_name(self.file.fileno(), self.path)

    def move(self, path: str) -> None:
        if self._has_name:
            os.rename(self.path, path)
        else:
            _give_name(self.file.fileno(), path)


def _sync(descriptor: int) -> None:
    """Syncs the file in pieces, since not even SIGKILL ends a process that waits for gigabytes to reach the disk."""
    for start in range(0, os.fstat(descriptor).st_size - _SYNCED_AT_ONCE, _SYNCED_AT_ONCE):
        try:
            piece = mmap.mmap(descriptor, _SYNCED_AT_ONCE, offset=start)
        except OSError:  # not every file system maps files
            break
        with piece:
            piece.flush()
    os.fsync(descriptor)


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
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as copy:
            with suppress(OSError):
                os.fchmod(copy.fileno(), os.fstat(descriptor).st_mode & 0o777)
            while chunk := os.pread(descriptor, 1 << 20, copy.tell()):
                copy.write(chunk)
