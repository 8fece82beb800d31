"""A thread pool, for work that releases the GIL: scanning, inflating and NumPy do."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stepscope.sources.abandonment import stop_when

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")


def thread_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(work: Callable[[_Item], _Value], items: Sequence[_Item], threads: int = 0) -> Iterator[_Value]:
    """Yields the results in order. If the caller stops waiting, as on Ctrl-C, the work under way stops soon too."""
    if len(items) < 2:
        yield from map(work, items)
        return
    is_over = threading.Event()
    pool = ThreadPoolExecutor(threads or thread_count(), "stepscope", initializer=stop_when, initargs=(is_over,))
    try:
        yield from pool.map(work, items)
    finally:
        is_over.set()
        pool.shutdown(wait=False, cancel_futures=True)
