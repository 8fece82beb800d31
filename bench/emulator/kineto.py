"""Collects one rank's events and writes them in Kineto's JSON format."""

import gzip
import itertools
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .clock import now

DEVICE_PROPERTIES = {
    "name": "Emulated accelerator",
    "totalGlobalMem": 42297524224,
    "computeMajor": 8,
    "computeMinor": 0,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerMultiprocessor": 2048,
    "warpSize": 32,
    "numSms": 108,
}


class _OpenSpans(threading.local):
    def __init__(self) -> None:
        self.tid = threading.get_native_id()
        self.operators: list[int] = []
        self.frames: list[int] = []


class Recorder:
    """Times are nanoseconds of `clock.now` until they are written."""

    def __init__(self, rank: int, with_frames: bool) -> None:
        self.rank, self.with_frames, self.pid = rank, with_frames, os.getpid()
        self._events: list[tuple] = []
        self._ids, self._frame_ids, self._correlations = itertools.count(1), itertools.count(1), itertools.count(1)
        self._open = _OpenSpans()

    def add(self, category: str, name: str, start: int, end: int, args: dict, track: tuple | None = None) -> None:
        """Add an event to the (pid, tid) of `track`, or else to the calling thread."""
        self._events.append((category, name, *(track or (self.pid, self._open.tid)), start, end, args))

    @contextmanager
    def operator(self, name: str, args: dict | None = None, category: str = "cpu_op") -> Iterator[None]:
        start, external_id = now(), next(self._ids)
        self._open.operators.append(external_id)
        yield
        self._open.operators.pop()
        self.add(category, name, start, now(), {"External id": external_id, **(args or {})})

    def annotation(self, name: str, args: dict | None = None):
        return self.operator(name, args, "user_annotation")

    @contextmanager
    def frame(self, *names: str) -> Iterator[None]:
        """Nested Python frames, outermost first. They leave no event unless frames are recorded."""
        if not (self.with_frames and names):
            yield
            return
        start, frames = now(), self._open.frames
        args = {"Python parent id": frames[-1] if frames else None, "Python id": next(self._frame_ids)}
        frames.append(args["Python id"])
        with self.frame(*names[1:]):
            yield
        frames.pop()
        self.add("python_function", names[0], start, now(), args)

    @contextmanager
    def call(self, name: str) -> Iterator[dict]:
        """A runtime call. Yields the ids that tie device work to it."""
        start, ids = now(), {"correlation": next(self._correlations)}
        if self._open.operators:
            ids["External id"] = self._open.operators[-1]
        yield ids
        self.add("cuda_runtime", name, start, now(), ids)

    def write(self, path: Path, header: dict, window: tuple[int, int], clock_offset_ns: int) -> None:
        """Write the events that start in `window`, and the Python frames that overlap it, as Kineto does."""
        begin, finish = window
        events, streams = [], set()
        for category, name, pid, tid, start, end, args in self._events:
            if category == "python_function" and start < finish and end > begin:
                start, end = max(start, begin), min(end, finish)
            if not begin <= start <= finish:
                continue
            place = {"pid": pid, "tid": tid, "ts": (start + clock_offset_ns) / 1e3}
            events.append({"ph": "X", "cat": category, "name": name, **place, "dur": (end - start) / 1e3, "args": args})
            if category in ("kernel", "gpu_memcpy"):
                streams.add(tid)
                events.append({"ph": "f", "id": args["correlation"], **place, "cat": "ac2g", "name": "ac2g", "bp": "e"})
            elif category == "cuda_runtime" and ("Launch" in name or "Memcpy" in name):
                events.append({"ph": "s", "id": args["correlation"], **place, "cat": "ac2g", "name": "ac2g"})
        events += self._metadata((begin + clock_offset_ns) / 1e3, (finish - begin) / 1e3, streams)
        trace = {
            "schemaVersion": 1,
            "synthetic": "Recorded on an emulated accelerator: kernels are timed waits",
            "deviceProperties": [{"id": self.rank, **DEVICE_PROPERTIES}],
            **({"with_stack": 1} if self.with_frames else {}),
            **header,
            "traceEvents": events,
            "traceName": path.name,
        }
        path.write_bytes(gzip.compress(json.dumps(trace).encode(), compresslevel=1))

    def _metadata(self, ts: float, dur: float, streams: set[int]) -> list[dict]:
        labels = [
            ("process_name", self.pid, 0, {"name": "python3"}),
            ("process_labels", self.pid, 0, {"labels": "CPU"}),
            ("process_name", self.rank, 0, {"name": "python3"}),
            ("process_labels", self.rank, 0, {"labels": f"GPU {self.rank}"}),
            ("thread_name", self.pid, self._open.tid, {"name": f"thread {self._open.tid} (python3)"}),
            *(("thread_name", self.rank, stream, {"name": f"stream {stream} "}) for stream in sorted(streams)),
        ]
        span = {"pid": "Spans", "tid": "PyTorch Profiler", "name": "PyTorch Profiler (0)", "args": {"Op count": 0}}
        return [
            *({"name": name, "ph": "M", "ts": ts, "pid": p, "tid": t, "args": args} for name, p, t, args in labels),
            {"ph": "X", "cat": "Trace", "ts": ts, "dur": dur, **span},
        ]
