"""Columns too large for memory, kept in unnamed files and mapped."""

import mmap
import os
import tempfile
from contextlib import suppress
from typing import IO, Any
from weakref import WeakSet

import numpy as np

from stepscope.model.arrays import Array
from stepscope.sources.abandonment import stop_if_abandoned
from stepscope.sources.limits import require_free_space, size_setting
from stepscope.sources.mapping import map_file

SPILL_BYTES = 128 << 20  # at the default of STEPSCOPE_MEMORY_BYTES, with which it scales
_DEFAULT_MEMORY_BYTES = 3 << 29
_LEAST_MEMORY_BYTES = 12 << 20


def memory_bytes() -> int:
    return max(size_setting("STEPSCOPE_MEMORY_BYTES", _DEFAULT_MEMORY_BYTES), _LEAST_MEMORY_BYTES)


def release_pages(part: Array) -> None:
    """If these bytes are of a mapped file, they stop counting as resident, and are mapped again when next used."""
    owner: Any = part
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and part.nbytes:
        start = part.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
        with suppress(OSError):
            owner.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, part.nbytes + start % mmap.PAGESIZE)


class Scratch:
    """Allocates large columns in files beside the cache, as /tmp is often memory. With no disk, it uses memory."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder
        self.spill_bytes = SPILL_BYTES * memory_bytes() // _DEFAULT_MEMORY_BYTES
        self._mappings: WeakSet[mmap.mmap] = WeakSet()

    def mapped(self, file: IO[bytes], size: int, dtype: Any) -> Array:
        self._mappings.add(mapping := map_file(file, size, writable=True))
        return np.frombuffer(mapping, dtype)

    def release_pages(self) -> None:
        """Drops every mapped column from resident memory. Call it between stages, which seldom share columns."""
        for mapping in self._mappings:
            release_pages(np.frombuffer(mapping, np.uint8))

    def file(self) -> IO[bytes] | None:
        for chosen in (self.folder, None):
            with suppress(OSError):  # `gettempdir` too fails, when every disk is full
                folder = chosen or tempfile.gettempdir()
                os.makedirs(folder, mode=0o700, exist_ok=True)
                return tempfile.TemporaryFile(dir=folder, buffering=0)
        return None

    def empty(self, count: int, dtype: Any) -> Array:
        stop_if_abandoned()
        size = count * np.dtype(dtype).itemsize
        # Blocks are reserved first: a write through a mapping to a full disk would kill the process.
        if size >= self.spill_bytes // 4 and hasattr(os, "posix_fallocate") and (file := self.file()):
            with file, suppress(OSError):
                require_free_space(file.fileno(), size)
                os.posix_fallocate(file.fileno(), 0, size)
                return self.mapped(file, size, dtype)
        return np.empty(count, dtype)

    def full(self, count: int, value: int, dtype: Any) -> Array:
        column = self.empty(count, dtype)
        column.fill(value)
        return column


class Spool:
    """Collects a column that arrives in batches, in a scratch file. A single batch is used without a copy."""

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
                require_free_space(self._file.fileno(), batch.nbytes)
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
                    parts.insert(0, self._scratch.mapped(self._file, self._spilled, last_batch.format))
        return parts[0] if len(parts) == 1 else np.concatenate([np.asarray(last_batch)[:0], *parts])
