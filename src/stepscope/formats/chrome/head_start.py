"""Scans a file on another core while the rest of the program is still being imported."""

from contextlib import suppress

from stepscope.formats.chrome.feeding import Feeder
from stepscope.formats.chrome.opening import looks_like_trace
from stepscope.model.cores import start_thread
from stepscope.model.errors import StepscopeError
from stepscope.sources.content import Content
from stepscope.sources.source import Source

_LEAST_BYTES = 1 << 20
_MOST_BATCH_BYTES = 128 << 20


class HeadStart:
    def __init__(self, content: Content) -> None:
        self.feeder = Feeder(content)
        self._is_claimed = self._failed = False
        self._thread = start_thread(self._feed, "stepscope-scan")

    def _feed(self) -> None:
        try:
            while not self._is_claimed and self.feeder.scanner.batch_bytes < _MOST_BATCH_BYTES:
                if not self.feeder.feed_more():
                    return
        except Exception:  # the ordinary scan will meet it again, and knows what to say
            self._failed = True

    def stop(self) -> bool:
        """Returns whether the scan can be carried on."""
        self._is_claimed = True
        if self._thread:
            self._thread.join()
        return not self._failed


_started: dict[tuple[str, str], HeadStart] = {}


def begin(source: Source) -> None:
    with suppress(StepscopeError):
        if source.size >= _LEAST_BYTES and looks_like_trace((content := Content(source)).head):
            _started[source.identity, source.stamp] = HeadStart(content)


def claim(source: Source) -> Feeder | None:
    started = _started.pop((source.identity, source.stamp), None)
    return started.feeder if started and started.stop() else None
