"""What we collect beside torch's profiler, and add to its trace. A collector that fails is dropped, never fatal."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from stepscope.capture.safety import warn

T = TypeVar("T")

# Of the header's "stepscope" field, and of the events that collectors add. docs/formats/recordings.md describes both.
FORMAT_VERSION = 1


class Collector:
    """Every method is called on the thread that takes the steps."""

    def start(self) -> None:
        """The profile has started. It may skip some steps before it records."""

    def step(self, is_profiled: bool, will_record: bool) -> None:
        """A step has ended, in which the profiler was on or not. It is called before the profiler acts on that."""

    def before_change(self) -> None:
        """The profiler is about to change its state, which may end the recording and save it."""

    def after_change(self, is_recording: bool) -> None:
        """The profiler has changed its state."""

    def stop(self) -> None:
        """The profile has ended, and its last trace is saved."""

    def fields(self) -> dict[str, Any]:
        """For the header's "stepscope" field, when a trace is saved."""
        return {}

    def events(self, base_ns: int) -> list[dict[str, Any]]:
        """Chrome trace events for that trace. Their times are microseconds since `base_ns`, on the wall clock."""
        return []


class Collectors:
    def __init__(self, collectors: Iterable[Collector] = ()) -> None:
        self._working = list(collectors)

    def each(self, call: Callable[[Collector], T]) -> list[T]:
        results = []
        for collector in list(self._working):
            try:
                results.append(call(collector))
            except Exception as error:
                self._working.remove(collector)
                warn(f"the recording goes on without its {type(collector).__name__}: {type(error).__name__}: {error}")
                Collectors([collector] if call is not _stop else []).stop()
        return results

    def stop(self) -> None:
        self.each(_stop)

    def fields(self) -> dict[str, Any]:
        fields = {key: value for each in self.each(lambda each: each.fields()) for key, value in each.items()}
        return {"version": FORMAT_VERSION} | fields if fields else {}

    def events(self, base_ns: int) -> list[dict[str, Any]]:
        return [event for events in self.each(lambda each: each.events(base_ns)) for event in events]


def _stop(collector: Collector) -> None:
    collector.stop()
