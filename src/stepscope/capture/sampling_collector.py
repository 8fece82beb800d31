"""Samples Python stacks while the profiler records, and adds them to its trace."""

import os
import time
from typing import Any

from stepscope.capture.collectors import Collector
from stepscope.capture.sampling import Sampler, ThreadSamples
from stepscope.capture.sampling_events import EventWriter
from stepscope.knowledge.python_frames import SAMPLED_THREAD_KEY

_MOST_THREADS = 16


class StackSampler(Collector):
    def __init__(self) -> None:
        self._sampler: Sampler | None = None
        self._is_sampling = False
        self._until_ns = 0

    @property
    def sampler(self) -> Sampler | None:
        return self._sampler

    def after_change(self, is_recording: bool) -> None:
        if not is_recording:
            self.stop()
        elif not self._is_sampling:
            self._sampler, self._is_sampling = Sampler(), True
            self._sampler.start()

    def before_change(self) -> None:
        self._until_ns = time.time_ns()

    def stop(self) -> None:
        self._halt()
        self._sampler = None

    def fields(self) -> dict[str, Any]:
        self._halt()
        if not (sampler := self._sampler):
            return {}
        if sampler.error:
            raise sampler.error
        return {"sampling": {"samples": sampler.count, "duration_ns": sampler.last_ns - sampler.since_ns}}

    def events(self, base_ns: int) -> list[dict[str, Any]]:
        self._halt()
        if not (sampler := self._sampler):
            return []
        writer = EventWriter(base_ns, sampler.since_ns, self._until_ns)
        for thread in _working(sampler.threads):
            changes = zip(thread.times, map(sampler.frames_of, thread.stacks), strict=True)
            writer.add_track(changes, os.getpid(), f"Samples of {thread.name}", {SAMPLED_THREAD_KEY: thread.native_id})
        return writer.events

    def _halt(self) -> None:
        if self._sampler and self._is_sampling:
            self._is_sampling = False
            self._sampler.stop()


def _working(threads: list[ThreadSamples]) -> list[ThreadSamples]:
    """The thread that takes the steps, which is first, and the busiest of those that did not just stand still."""
    others = sorted((each for each in threads[1:] if len(each.stacks) > 1), key=lambda each: -len(each.stacks))
    return [*threads[:1], *others][:_MOST_THREADS]
