"""Columns too large for memory, kept in unnamed files and mapped."""

import mmap
import os
import tempfile
from contextlib import suppress
from typing import IO, Any

import numpy as np

from stepscope.model.arrays import Array

SPILL_BYTES = 128 << 20


class Scratch:
    """Space beside the cache, since the temporary folder is often memory itself. Without any, memory is used."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder

    def file(self) -> IO[bytes] | None:
        for folder in filter(None, (self.folder, tempfile.gettempdir())):
            with suppress(OSError):
                os.makedirs(folder, mode=0o700, exist_ok=True)
                return tempfile.TemporaryFile(dir=folder, buffering=0)
        return None

    def empty(self, count: int, dtype: Any) -> Array:
        size = count * np.dtype(dtype).itemsize
        # Blocks are reserved first: a write through a mapping to a full disk would kill the process.
        if size >= SPILL_BYTES // 4 and hasattr(os, "posix_fallocate") and (file := self.file()):
            with file, suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, size)
                return np.frombuffer(mmap.mmap(file.fileno(), size), dtype)
        return np.empty(count, dtype)

    def full(self, count: int, value: int, dtype: Any) -> Array:
        column = self.empty(count, dtype)
        column.fill(value)
        return column


class Spool:
    """One column that arrives in batches. A single batch is used where it lies."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._file: IO[bytes] | None = None
        self._spilled = 0
        self._held: list[Array] = []

    def spill(self, batch: memoryview) -> None:
        self._held.append(np.asarray(batch))
        self._file = self._file or self._scratch.file()
        if self._file and len(self._held) == 1:
            with suppress(OSError):
                if self._file.write(batch) == batch.nbytes:
                    self._spilled += batch.nbytes
                    self._held.clear()

    def finish(self, last_batch: memoryview) -> Array:
        if not self._file and not self._held:
            return np.asarray(last_batch)
        self.spill(last_batch)
        parts = self._held
        if self._file:
            with self._file:
                if self._spilled:
                    parts.insert(0, np.frombuffer(mmap.mmap(self._file.fileno(), self._spilled), last_batch.format))
        return parts[0] if len(parts) == 1 else np.concatenate([np.asarray(last_batch)[:0], *parts])
