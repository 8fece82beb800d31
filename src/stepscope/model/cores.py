"""Shares the machine's cores among threads, for work that releases the GIL: scanning, inflating and NumPy do."""

import os
import resource
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar, overload

from stepscope.model.errors import UsageError
from stepscope.model.message import say

_A = TypeVar("_A")
_B = TypeVar("_B")
_C = TypeVar("_C")

LEAST_SHARED_ROWS = 100_000  # with fewer, most of the time goes to Python, which threads cannot share
_MOST_THREADS = 4  # for one call; more would wait for the GIL
_ADDRESS_BYTES_PER_CORE = 256 << 20  # under `ulimit -v`, which counts the stack and heap that each thread reserves

_changes = threading.Condition()
_other_threads = 0  # how many are at work besides the first


def core_count() -> int:
    if text := os.environ.get("STEPSCOPE_CORES", "").strip():
        if not (text.isascii() and text.isdigit() and len(text) < 5 and int(text)):
            raise UsageError(say("STEPSCOPE_CORES must be a number such as 4, not {text!r}", text=text))
        return int(text)
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return count if cap == resource.RLIM_INFINITY else min(count, max(cap // _ADDRESS_BYTES_PER_CORE, 1))


def spare_cores() -> int:
    return max(core_count() - 1 - _other_threads, 0)


def threads_for(rows: int) -> int:
    """How many a native loop over so many rows may use."""
    return 1 + spare_cores() if rows >= LEAST_SHARED_ROWS else 1


def start_thread(work: Callable[[], object], name: str, *, daemon: bool = True) -> threading.Thread | None:
    """None at a cap on threads or memory. A scan takes as many as it can get, so any caller may have to do without."""
    thread = threading.Thread(target=work, name=name, daemon=daemon)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


@contextmanager
def occupying(cores: int) -> Iterator[None]:
    """Keeps so many cores from being spare. A thread that only waits lends its own, with -1."""
    _occupy(cores)
    try:
        yield
    finally:
        _occupy(-cores)


def _occupy(cores: int) -> None:
    global _other_threads
    with _changes:
        _other_threads += cores
        _changes.notify_all()


@overload
def side_by_side(a: Callable[[], _A], b: Callable[[], _B], /, *, rows: int) -> tuple[_A, _B]: ...
@overload
def side_by_side(
    a: Callable[[], _A], b: Callable[[], _B], c: Callable[[], _C], /, *, rows: int
) -> tuple[_A, _B, _C]: ...
def side_by_side(*tasks: Callable[[], Any], rows: int) -> tuple[Any, ...]:
    """The results of tasks that each work on about so many rows. None may change what another reads."""
    return tuple(on_spare_cores(lambda task: task(), tasks, rows))


def on_spare_cores(work: Callable[[_A], _B], items: Sequence[_A], rows: int) -> list[_B]:
    """As `map`, with the help of any core that is or becomes spare. It raises what `map` would have raised first."""
    if rows < LEAST_SHARED_ROWS or len(items) < 2:
        return [*map(work, items)]
    waiting, results, failures = deque(enumerate(items)), dict[int, _B](), dict[int, BaseException]()

    def take_turns() -> None:
        while True:
            with _changes:
                if failures or not waiting:
                    return
                index, item = waiting.popleft()
            try:
                results[index] = work(item)
            except BaseException as error:
                failures[index] = error

    def assist() -> None:
        with _changes:
            _changes.wait_for(lambda: failures or not waiting or spare_cores())
            _occupy(1)
        try:
            take_turns()
        finally:
            _occupy(-1)

    helpers = []
    try:
        for _ in range(min(_MOST_THREADS, len(items), core_count()) - 1):
            if helper := start_thread(partial(copy_context().run, assist), "stepscope-share"):
                helpers.append(helper)
        take_turns()
    finally:
        with _changes:
            waiting.clear()
            _changes.notify_all()
    if all(isinstance(error, Exception) for error in [*failures.values()]):  # Ctrl-C waits for nobody
        with occupying(-1):
            for helper in helpers:
                helper.join()
    if failures:
        raise failures[min([*failures], key=lambda index: (isinstance(failures[index], Exception), index))]
    return [results[index] for index in range(len(items))]
