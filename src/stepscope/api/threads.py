"""Work on every core, where it releases the GIL: scanning, inflating and NumPy do."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")


def thread_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(work: Callable[[_Item], _Value], items: Sequence[_Item]) -> Iterator[_Value]:
    """In order."""
    if len(items) < 2:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(thread_count(), thread_name_prefix="stepscope")
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
