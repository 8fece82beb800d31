"""A file that can be opened more than once, and recognised when it has not changed."""

import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from isal.isal_zlib import crc32

from stepscope.model.errors import FileError, cause_of

_SAMPLE_BYTES = 256 << 10


class Source:
    def __init__(self, path: str) -> None:
        self.path = path
        self._location = os.path.abspath(path)
        with self._errors():
            status = os.stat(path)
            self.is_lasting = not stat.S_ISFIFO(status.st_mode)
            if not self.is_lasting:
                self._keep_pipe()
            elif not stat.S_ISREG(status.st_mode):
                raise FileError(path, "it is not a regular file")
            self.size = os.stat(self._location).st_size

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self._errors(), open(self._location, "rb") as file:
            yield file

    def fingerprint(self) -> str:
        """Changes whenever the content may have. The samples catch rewrites within one tick of a coarse clock."""
        with self.open() as file:
            status = os.fstat(file.fileno())
            sample = crc32(file.read(_SAMPLE_BYTES))
            file.seek(max(status.st_size - _SAMPLE_BYTES, file.tell()))
            sample = crc32(file.read(_SAMPLE_BYTES), sample)
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {sample}"

    @property
    def identity(self) -> str:
        """The same for every name of one file."""
        return os.path.realpath(self._location)

    def _keep_pipe(self) -> None:
        descriptor, self._location = tempfile.mkstemp(prefix="stepscope-")
        weakref.finalize(self, os.unlink, self._location)
        with open(descriptor, "wb") as copy, open(self.path, "rb") as pipe:
            shutil.copyfileobj(pipe, copy)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FileError(self.path, cause_of(error)) from error
