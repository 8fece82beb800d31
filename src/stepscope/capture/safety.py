"""Ways for the profiler to fail without harming the job that it measures."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stepscope.model.display import printable


def warn(message: str) -> None:
    """Issues a warning that never raises, even where warnings have been made errors."""
    message = f"stepscope: {printable(message)}"
    try:
        warnings.warn(message, stacklevel=3)
    except Warning:
        with suppress(OSError, ValueError):
            print(message, file=sys.stderr)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Holds Ctrl-C and SIGTERM until the block ends. A third one is let through, for an export that hangs.

    SIGCHLD is held too where Python handles it: torch's handler raises, wherever it is, if a loader's worker has died.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    previous = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if (handler := signal.getsignal(number)) is not None
    }
    if hasattr(signal, "SIGCHLD") and callable(handler := signal.getsignal(signal.SIGCHLD)):
        previous[signal.SIGCHLD] = handler

    def release() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)
        pending, received[:] = dict.fromkeys(received), []
        for held in pending:
            signal.raise_signal(held)

    def hold(number: int, _: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) + received.count(signal.SIGTERM) > 2:
            release()

    for number in previous:
        signal.signal(number, hold)
    try:
        yield
    finally:
        release()
