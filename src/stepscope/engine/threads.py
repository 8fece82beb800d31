"""A thread pool for the work on several files."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stepscope.model.cores import core_count, occupying
from stepscope.sources.abandonment import stop_when

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")


def in_parallel(work: Callable[[_Item], _Value], items: Sequence[_Item], threads: int = 0) -> Iterator[_Value]:
    """Yields the results in order. If the caller stops waiting, as on Ctrl-C, the work under way stops soon too."""
    if len(items) < 2:
        yield from map(work, items)
        return
    is_over = threading.Event()
    pool = ThreadPoolExecutor(threads or core_count(), "stepscope", initializer=stop_when, initargs=(is_over,))
    try:
        with occupying(min(len(items), core_count()) - 1):
            yield from pool.map(work, items)
    finally:
        is_over.set()
        pool.shutdown(wait=False, cancel_futures=True)
