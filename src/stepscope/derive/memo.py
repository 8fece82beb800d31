"""Keeps what was derived from a trace for as long as that trace lives."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from stepscope.model.trace import Trace

T = TypeVar("T")


def once_per_trace(derive: Callable[[Trace], T]) -> Callable[[Trace], T]:
    """As `functools.cached_property`, for a function outside the class. Callers must not change the result."""
    key = f"{derive.__module__}.{derive.__name__}"

    @wraps(derive)
    def derived(trace: Trace) -> T:
        if key not in vars(trace):
            vars(trace)[key] = derive(trace)
        value: T = vars(trace)[key]
        return value

    return derived
