"""Cancels work in threads after Ctrl-C, and in child processes whose parent has died."""

import os
import threading

_own = threading.local()


class Abandoned(BaseException):
    """Unwinds a thread as KeyboardInterrupt does."""


def stop_when(is_over: threading.Event) -> None:
    """Once the event is set, this thread's work ends at its next `stop_if_abandoned`."""
    _own.is_over = is_over


def stop_if_abandoned() -> None:
    if (is_over := getattr(_own, "is_over", None)) and is_over.is_set():
        raise Abandoned


def exit_with_parent(descriptor: int = 1) -> None:
    """Ends this process, even in the middle of work, when the parent's end of the pipe at `descriptor` closes."""
    import select

    def watch() -> None:
        pipe = select.poll()
        pipe.register(descriptor, select.POLLHUP | select.POLLERR)
        pipe.poll()
        os._exit(1)

    threading.Thread(target=watch, name="stepscope-parent", daemon=True).start()
