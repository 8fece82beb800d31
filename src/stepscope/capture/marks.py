"""A named stretch of time that is added to the trace when it is saved, so its name can say what it came to."""

import os
import threading
from typing import Any, NamedTuple


class Mark(NamedTuple):
    name: str
    thread: int
    start_ns: int  # on the wall clock
    end_ns: int

    @classmethod
    def here(cls, name: str, start_ns: int, end_ns: int) -> "Mark":
        return cls(name, threading.get_native_id(), start_ns, end_ns)

    def event(self, base_ns: int) -> dict[str, Any]:
        """Times are whole microseconds, so that rounding cannot make neighbours overlap."""
        start, end = ((time - base_ns) // 1000 for time in (self.start_ns, self.end_ns))
        place = {"pid": os.getpid(), "tid": self.thread, "ts": start, "dur": max(end - start, 0)}
        return {"ph": "X", "cat": "user_annotation", "name": self.name, **place}
