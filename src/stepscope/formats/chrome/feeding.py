"""Feeds a file's content to the native scanner. It imports no NumPy, so a scan can start before that."""

from collections.abc import Sequence

from stepscope import _native
from stepscope.formats.chrome.opening import name_style
from stepscope.model.cores import spare_cores
from stepscope.model.errors import file_errors
from stepscope.sources.content import Content, FileRange

LEAST_SHARED_BYTES = 1 << 20  # a smaller file is scanned on one core


class Feeder:
    def __init__(self, content: Content, *, rewrite: bool = False, seams: Sequence[int] = ()) -> None:
        threads = 1 + spare_cores() * (content.source.size >= LEAST_SHARED_BYTES)
        self.content = content
        self.scanner = _native.Scanner(rewrite, *name_style(content.head), [*seams], threads)
        self.remaining = content.chunks_or_ranges()
        self.size = 0  # of the text so far

    def feed_more(self, end: int | None = None) -> bool:
        """False if there was no more, or no more before the offset `end`."""
        if (end is not None and self.size >= end) or not (part := next(self.remaining, b"")):
            return False
        size = len(part) if end is None else min(len(part), end - self.size)
        with file_errors(self.content.path):
            if isinstance(part, FileRange):
                self.scanner.feed_file(part.descriptor, part.offset, size)
            else:
                self.scanner.feed(part[:size])
        self.size += size
        return True

    def finish(self) -> dict[str, memoryview]:
        with file_errors(self.content.path):
            return self.scanner.finish()
