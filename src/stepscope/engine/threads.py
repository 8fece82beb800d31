"""A thread pool for the work on several files."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from stepscope.model.cores import core_count, occupying, start_thread
from stepscope.sources.abandonment import stop_when

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")


def in_parallel(work: Callable[[_Item], _Value], items: Sequence[_Item], threads: int = 0) -> Iterator[_Value]:
    """Yields the results in order. If the caller stops waiting, as on Ctrl-C, the work under way stops soon too."""
    if len(items) < 2:
        yield from map(work, items)
        return
    is_over = threading.Event()
    results = deque(Future[_Value]() for _ in items)
    waiting = deque(zip(items, results, strict=True))

    def settle(item: _Item, result: Future[_Value]) -> None:
        try:
            result.set_result(work(item))
        except BaseException as error:
            result.set_exception(error)

    def take_turns() -> None:
        stop_when(is_over)
        with suppress(IndexError):
            while not is_over.is_set():
                settle(*waiting.popleft())

    try:
        with occupying(min(len(items), core_count()) - 1):
            # Not `ThreadPoolExecutor`, which fails unless all of its threads can start.
            count = min(threads or core_count(), len(items))
            if [*filter(None, (start_thread(take_turns, "stepscope", daemon=False) for _ in range(count)))]:
                while results:
                    yield results.popleft().result()
            else:
                yield from map(work, items)
    finally:
        is_over.set()
