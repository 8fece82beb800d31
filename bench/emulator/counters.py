"""Counters in shared memory that any thread of any process can wait on. Every dependency in a job is one of these."""

import multiprocessing
import threading
from collections.abc import Hashable, Iterable

from . import clock

FORK = multiprocessing.get_context("fork")
MAX_WAITERS = 64
NOBODY = -1


class Counters:
    """Create before forking. Each counter has one writer, so none needs a lock that a preempted process could hold."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        self._index = {key: index for index, key in enumerate(keys)}
        self._values = FORK.RawArray("q", len(self._index))
        self._awaited = FORK.RawArray("q", [NOBODY] * MAX_WAITERS)
        self._targets = FORK.RawArray("q", MAX_WAITERS)
        self._woken_at = FORK.RawArray("q", MAX_WAITERS)
        self._wakeups = [FORK.Semaphore(0) for _ in range(MAX_WAITERS)]
        self._waiters = FORK.Value("i", 0)
        self._thread = threading.local()

    def value(self, key: Hashable) -> int:
        return self._values[self._index[key]]

    def advance(self, key: Hashable) -> int:
        """Add one, wake the threads that waited for it, and return the new value."""
        index = self._index[key]
        value = self._values[index] = self._values[index] + 1
        for slot, awaited in enumerate(self._awaited[: self._waiters.get_obj().value]):
            if awaited == index and self._targets[slot] <= value:
                self._woken_at[slot] = clock.now()
                self._wakeups[slot].release()
        return value

    def wait(self, key: Hashable, target: int) -> None:
        """Block until the counter reaches `target`."""
        index, slot = self._index[key], self._slot()
        self._woken_at[slot] = 0
        self._targets[slot], self._awaited[slot] = target, index
        while self._values[index] < target:
            # The timeout covers the rare wake-up that is lost for want of a lock.
            self._wakeups[slot].acquire(timeout=0.05)
        self._awaited[slot] = NOBODY
        if self._woken_at[slot]:
            clock.note_delay(self._woken_at[slot])

    def _slot(self) -> int:
        if not hasattr(self._thread, "slot"):
            with self._waiters.get_lock():
                self._thread.slot = self._waiters.value
                self._waiters.value += 1
        return self._thread.slot
