"""Keeps the work on a large trace within STEPSCOPE_MEMORY_BYTES, whatever arrays it makes and columns it reads.

Past the bound, NumPy puts new large arrays in mapped files. A thread drops mapped pages from resident memory as they
add up. They stay in the system's cache, and are mapped again when next used. Both need Linux.
"""

import mmap
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from stepscope import _native
from stepscope.model.cores import start_thread
from stepscope.sources.limits import SPARED_DISK_BYTES
from stepscope.sources.mapping import release_all_pages
from stepscope.sources.scratch import memory_bytes

_STREAMING_SHARE = 32  # one part in so many
_LEAST_ARRAY_SHARE = 64  # of the bound
_MOST_LEAST_ARRAY_BYTES = 4 << 20
_WATCH_SECONDS = 0.01
# Pages that are read at random come straight back, at a few times the cost of dropping them.
_PAUSE_PER_RELEASE = 10

_NUMPY: Any = np.empty.__self__  # type: ignore[attr-defined]  # its C module, whose name changed in NumPy 2
_folder = ContextVar[str | None]("folder", default=None)


@contextmanager
def within_memory(folder: str | None, share: int = 1) -> Iterator[None]:
    """For the arrays of the current thread. Without a folder, their files are in the temporary one."""
    most = memory_bytes() // share
    least = min(most // _LEAST_ARRAY_SHARE, _MOST_LEAST_ARRAY_BYTES)
    place = os.fsencode(folder or os.environ.get("TMPDIR") or "/tmp")
    allocator = _native.spilling_allocator(_NUMPY._ARRAY_API, place, most, least, SPARED_DISK_BYTES)
    with _watcher.holding_to(most // 2):
        earlier, token = _native.use_allocator(_NUMPY._ARRAY_API, allocator), _folder.set(folder)
        try:
            yield
        finally:
            _native.use_allocator(_NUMPY._ARRAY_API, earlier)
            _folder.reset(token)


def streaming() -> AbstractContextManager[None]:
    """A far lower bound, for a table with a row for each event: writing it out takes longer than spilling does."""
    return within_memory(_folder.get(), _STREAMING_SHARE)


class _PageWatcher:
    """One thread, for as long as any other asks for it. It keeps to the lowest of their limits."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._limits: list[int] = []
        self._thread: threading.Thread | None = None
        self._is_over = threading.Event()
        self._others = 0  # the mapped bytes that are not ours, such as libraries

    @contextmanager
    def holding_to(self, limit: int) -> Iterator[None]:
        with self._lock:
            if not (limits := self._limits):
                self._thread, self._is_over = None, threading.Event()
            limits.append(limit)
            is_over = self._is_over
        try:
            with self._lock:  # within `try`, since Ctrl-C may land while the thread starts
                self._thread = self._thread or start_thread(partial(self._watch, is_over), "stepscope-pages")
            yield
        finally:
            with self._lock:
                limits.remove(limit)
                is_last, thread = not limits, self._thread
            if is_last:
                is_over.set()
                if thread:
                    thread.join()
                self._release_past(limit)

    def _watch(self, is_over: threading.Event) -> None:
        pause = _WATCH_SECONDS
        while not is_over.wait(pause):
            began = time.thread_time()
            self._release_past(min(self._limits.copy(), default=sys.maxsize))
            pause = max(_WATCH_SECONDS, _PAUSE_PER_RELEASE * (time.thread_time() - began))

    def _release_past(self, limit: int) -> None:
        anonymous, mapped = _resident_bytes()
        if mapped - self._others > limit:
            release_all_pages()
            _native.release_spilled_pages()
            self._others = _resident_bytes()[1]
            if anonymous > 2.5 * limit:  # well past the bound on arrays
                _native.return_freed_memory()


def _resident_bytes() -> tuple[int, int]:
    """Anonymous, and of mapped files."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            resident, mapped = (int(pages) * mmap.PAGESIZE for pages in file.read(200).split()[1:3])
    except (OSError, MemoryError):
        return 0, 0
    return resident - mapped, mapped


_watcher = _PageWatcher()
os.register_at_fork(after_in_child=_watcher.reset)
