"""Lets a forked child exit. Once the profiler has run, its destructors wait for a thread that the child lacks."""

import os
from contextlib import suppress
from functools import cache


@cache
def protect_forked_children() -> None:
    import ctypes

    with suppress(AttributeError, OSError, TypeError):  # only glibc has `on_exit`
        libc = ctypes.CDLL(None)
        on_exit, at_exit, end, flush = libc.on_exit, libc["__cxa_atexit"], libc["_exit"], libc.fflush

        def end_before_destructors() -> None:
            """These run last first, after Python has finished. `on_exit` passes the status on."""
            on_exit(end, None)
            at_exit(flush, None, None)

        os.register_at_fork(after_in_child=end_before_destructors)
