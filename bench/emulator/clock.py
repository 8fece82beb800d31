"""Timed waits, and a log of how late this process woke from them."""

import ctypes
import sys
import time

now = time.monotonic_ns  # the same in every process of the machine

WAKE_NS = 20_000  # what waking from a sleep usually takes
LATE_NS = 200_000  # a longer delay means that the machine ran something else
PR_SET_TIMERSLACK = 29

delays: list[tuple[int, int]] = []  # (when, how late)


def use_precise_timers() -> None:
    """Linux otherwise adds up to 50 µs to every sleep. Threads and children inherit the setting."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_TIMERSLACK, 1, 0, 0, 0)


def note_delay(due: int) -> None:
    """Log it if this thread should have run at `due` and is late."""
    woke = now()
    if woke - due > LATE_NS:
        delays.append((woke, woke - due))


def sleep_ms(ms: float) -> None:
    """Sleep rather than spin, so that many ranks can share few cores."""
    if ms > 0:
        due = now() + round(ms * 1e6)
        time.sleep(max(ms * 1e6 - WAKE_NS, 1_000) / 1e9)
        note_delay(due)
