"""Maps a file without keeping it open, so that a job of any number of ranks fits the limit on open files."""

import ctypes
import mmap
import os
import threading
from contextlib import suppress
from functools import cache
from typing import IO, Any
from weakref import WeakSet

import numpy as np

_MAP_FIXED = 0x10  # on Linux and macOS alike
_mappings: WeakSet[mmap.mmap] = WeakSet()
_lock = threading.Lock()


def map_file(file: IO[bytes], size: int | None = None, *, writable: bool = False) -> mmap.mmap:
    mapping = _without_descriptor(file, os.fstat(file.fileno()).st_size if size is None else size, writable)
    with _lock:
        _mappings.add(mapping)
    return mapping


def release_all_pages() -> None:
    """No mapped file counts as resident any longer. Nothing is lost, even while other threads write to one."""
    with _lock:
        mappings = list(_mappings)
    for mapping in mappings:
        with suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED)


def _without_descriptor(file: IO[bytes], size: int, writable: bool) -> mmap.mmap:
    """Before Python 3.13, a mapping of a file holds a descriptor. So the file is mapped over an anonymous one."""
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    with suppress(OSError):
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE, protection)
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        if _system_mmap()(address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, file.fileno(), 0) == address:
            return mapping
        mapping.close()
    return mmap.mmap(file.fileno(), size, mmap.MAP_SHARED, protection)


@cache
def _system_mmap() -> Any:
    arguments = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *arguments)(("mmap", ctypes.CDLL(None)))
