"""The CUDA runtime as a host thread sees it: launches, events, copies and synchronisation, each recorded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from . import clock
from .counters import Counters
from .device import COMPUTE, Command, Device, progress
from .kineto import Recorder
from .spec import Job

LAUNCH_ARGS = {"registers per thread": 64, "shared memory": 0, "grid": [432, 1, 1], "block": [256, 1, 1]}


class Event(NamedTuple):
    """Complete once `stream` has finished `position` commands."""

    stream: int
    position: int
    correlation: int = -1


class Runtime:
    """Only one thread may queue work. Any thread may wait."""

    def __init__(self, job: Job, rank: int, device: Device, counters: Counters, trace: Recorder) -> None:
        self._job, self._rank, self._device, self._counters, self._trace = job, rank, device, counters, trace
        self._launched: list[tuple] = []

    def launch(self, name: str, command: Command, stream: int = COMPUTE, args: dict | None = None) -> Event:
        with self._trace.call("cudaLaunchKernel") as ids:
            return self._queue("kernel", name, command, stream, {**ids, **LAUNCH_ARGS, **(args or {})})

    def launch_graph(self, kernels: list[tuple[str, float]]) -> None:
        with self._trace.call("cudaGraphLaunch") as ids:
            for node, (name, ms) in enumerate(kernels):
                args = {**ids, **LAUNCH_ARGS, "graph id": 2, "graph node id": (2 << 32) + node}
                self._queue("kernel", name, Command(ms=ms), COMPUTE, args)

    def copy(self, call: str, name: str, ms: float, blocking: bool, stream: int = COMPUTE) -> None:
        with self._trace.call(call) as ids:
            copied = self._queue("gpu_memcpy", name, Command(ms=ms), stream, {**ids, "bytes": max(4, int(ms * 1e7))})
            if blocking:
                self._wait(copied)

    def record_event(self, stream: int = COMPUTE) -> Event:
        with self._trace.call("cudaEventRecord") as ids:
            return self.tail(stream)._replace(correlation=ids["correlation"])

    def stream_wait_event(self, stream: int, event: Event) -> None:
        with self._sync_call("cudaStreamWaitEvent", "Stream Wait Event", stream, event):
            self._device.submit(stream, Command(wait_for=((progress(self._rank, event.stream), event.position),)))

    def event_synchronize(self, event: Event) -> None:
        with self._sync_call("cudaEventSynchronize", "Event Sync", -1, event):
            self._wait(event)

    def stream_synchronize(self, stream: int = COMPUTE) -> None:
        with self._sync_call("cudaStreamSynchronize", "Stream Sync", stream):
            self._wait(self.tail(stream))

    def device_synchronize(self) -> None:
        with self._sync_call("cudaDeviceSynchronize", "Context Sync", -1):
            for event in self.tails():
                self._wait(event)

    def query(self, call: str, event: Event) -> bool:
        with self._trace.call(call):
            return self.is_complete(event)

    def is_complete(self, event: Event) -> bool:
        """Leaves no event, like reading a flag that a kernel writes to mapped memory."""
        return self._counters.value(progress(self._rank, event.stream)) >= event.position

    def tail(self, stream: int) -> Event:
        return Event(stream, self._device.submitted[stream])

    def tails(self) -> list[Event]:
        return [self.tail(stream) for stream, count in self._device.submitted.items() if count]

    def add_device_events(self, times: dict[int, list[tuple[int, int]]], launched_after: int) -> None:
        """Add to the trace the work that the device has timed."""
        for launched_at, category, name, event, args in self._launched:
            if launched_at >= launched_after:
                where = {"device": self._rank, "context": 1, "stream": event.stream}
                start, end = times[event.stream][event.position - 1]
                self._trace.add(category, name, start, end, {**args, **where}, (self._rank, event.stream))

    def _queue(self, category: str, name: str, command: Command, stream: int, args: dict) -> Event:
        while self._device.pending() >= self._job.queue_depth:
            finished = self._counters.value(progress(self._rank, stream))
            self._wait(Event(stream, min(finished + 1, self._device.submitted[stream])))
        event = Event(stream, self._device.submit(stream, command))
        self._launched.append((clock.now(), category, name, event, args))
        return event

    def _wait(self, event: Event) -> None:
        self._counters.wait(progress(self._rank, event.stream), event.position)

    @contextmanager
    def _sync_call(self, call: str, kind: str, stream: int, event: Event | None = None) -> Iterator[None]:
        with self._trace.call(call) as ids:
            start = clock.now()
            yield
            if self._job.sync_records:
                args = {**ids, "cuda_sync_kind": kind, "stream": stream, "device": self._rank, "context": 1}
                if event:
                    args["wait_on_stream"] = event.stream
                    args["wait_on_cuda_event_record_corr_id"] = args["wait_on_cuda_event_id"] = event.correlation
                self._trace.add("cuda_sync", kind, start, clock.now(), args, (self._rank, stream))
