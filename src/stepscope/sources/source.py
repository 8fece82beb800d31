"""A file that can be opened more than once, and recognised when it has not changed."""

import io
import os
import re
import stat
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, BinaryIO

from isal.isal_zlib import crc32

from stepscope.model.errors import FileError, LinkError, cause_of, file_errors
from stepscope.model.message import say
from stepscope.sources.cache_paths import SAMPLE_BYTES
from stepscope.sources.compression import StreamFlaws
from stepscope.sources.limits import Expansion, check_size, require_free_space
from stepscope.sources.temporary import temporary_errors

NEVER_LOGS = {".git", "__pycache__", "node_modules", "site-packages"}


class Source(ABC):
    path: str  # as the user would write it
    identity: str  # the same for every name of one file
    size: int
    stamp: str  # what the listing said of its version: cheaper and weaker than the fingerprint
    is_lasting = True
    is_remote = False
    is_private = False  # whether it is read from a copy that only this process has
    container: str | None = None  # the identity of the archive that holds it
    flaws = StreamFlaws()  # what that archive says is wrong with it

    @abstractmethod
    def open(self) -> AbstractContextManager[BinaryIO]:
        """A seekable file. Any failure to read it becomes a FileError."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes whenever the content may have."""

    @abstractmethod
    def neighbours(self, pattern: str, levels_up: int = 0) -> list["Source"]:
        """The files with a matching name in its folder, or in one above; none if that cannot be listed."""

    def check_share(self, what: str, size: int, limit: Expansion) -> None:  # noqa: B027
        """Refuses a member of an archive that expands past its share of what the whole archive may."""


@dataclass
class Listing:
    base: str  # the directory that runs are named from
    sources: list[Source]
    is_one_file: bool = False
    errors: list[FileError] = field(default_factory=list)


class RandomAccessFile(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def read_at(self, position: int, size: int) -> bytes:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._position)
        data = self.read_at(self._position, size) if size > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class LocalSource(Source):
    def __init__(self, path: str) -> None:
        self.path = path
        with file_errors(path):
            self._location = os.path.abspath(path)
            status = _status_of(path)
            if stat.S_ISFIFO(status.st_mode):
                self._keep_pipe()
                status = os.stat(self._location)
            elif not stat.S_ISREG(status.st_mode):
                raise FileError(path, say("it is not a regular file"))
        self.identity = os.path.realpath(self._location)
        self.size = status.st_size
        self.stamp = _stamp(status)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with file_errors(self.path), open(self._location, "rb") as file:
            file.seek(0)  # on macOS, /dev/fd shares its position
            yield file

    def fingerprint(self) -> str:
        # The samples catch a rewrite within one tick of a coarse clock.
        with self.open() as file:
            status = os.fstat(file.fileno())
            sample = crc32(file.read(SAMPLE_BYTES))
            file.seek(max(status.st_size - SAMPLE_BYTES, file.tell()))
            return f"{_stamp(status)} {crc32(file.read(SAMPLE_BYTES), sample)}"

    def neighbours(self, pattern: str, levels_up: int = 0) -> list[Source]:
        folder = os.path.normpath(os.path.join(self._location, *[os.pardir] * (levels_up + 1)))
        try:
            paths = (os.path.join(folder, name) for name in sorted(os.listdir(folder)) if re.fullmatch(pattern, name))
            return [LocalSource(path) for path in paths if os.path.isfile(path)]
        except (OSError, FileError):
            return []

    def _keep_pipe(self) -> None:
        """Copies it to a file with no name, which goes when the process does."""
        self.is_lasting = False
        with open(self.path, "rb") as pipe, unnamed_copy(self.path) as copy:
            weakref.finalize(self, copy.close)
            copy_within_limits(self.path, iter(lambda: pipe.read(1 << 20), b""), copy)
        self._location = f"/dev/fd/{copy.fileno()}"


def _status_of(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        if not os.path.islink(path):
            raise
        cause = say("it is a broken link to {target}: {cause}", target=os.readlink(path), cause=cause_of(error))
        raise LinkError(path, cause) from None


@contextmanager
def unnamed_copy(path: str) -> Iterator[IO[bytes]]:
    """A temporary file for the block to fill from `path`. It stays open afterwards."""
    import tempfile

    with temporary_errors(path):
        yield tempfile.TemporaryFile()  # noqa: SIM115


def copy_within_limits(path: str, chunks: Iterable[bytes], copy: IO[bytes]) -> None:
    """Writes `chunks` to `copy`. Raises past the size limit, or before the disk is full."""
    for chunk in chunks:
        check_size(path, say("its data"), copy.tell() + len(chunk))
        require_free_space(copy.fileno(), len(chunk))
        copy.write(chunk)
    copy.flush()


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
