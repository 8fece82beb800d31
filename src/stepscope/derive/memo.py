"""Keeps what was derived from a trace for as long as that trace lives."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from stepscope.model.trace import Trace

T = TypeVar("T")


def once_per_trace(derive: Callable[[Trace], T]) -> Callable[[Trace], T]:
    """As `functools.cached_property`, for a function outside the class. Callers must not change the result."""
    key = f"{derive.__module__}.{derive.__name__}"
    lock_key = f"{key} lock"

    @wraps(derive)
    def derived(trace: Trace) -> T:
        if key not in (known := vars(trace)):
            with known.setdefault(lock_key, threading.RLock()):  # a second thread waits for the first one's result
                try:
                    if key not in known:
                        known[key] = derive(trace)
                finally:
                    known.pop(lock_key, None)
        value: T = known[key]
        return value

    return derived
