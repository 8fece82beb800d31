"""Standard streams that behave the same whether they are closed, full, unbuffered or non-blocking."""

import io
import os
import sys
from contextlib import suppress
from typing import Any, TextIO

PIPE_CLOSED = 141


class Transcript:
    """The bytes that reach stdout, up to a limit, and whether any reached stderr."""

    def __init__(self, most_bytes: int) -> None:
        self.output = bytearray()
        self.is_whole, self.has_warnings = True, False
        self._most_bytes = most_bytes

    def add(self, descriptor: int, data: memoryview) -> None:
        if descriptor == 2:
            self.has_warnings = True
        elif self.is_whole and len(self.output) + len(data) <= self._most_bytes:
            self.output += data
        else:
            self.is_whole = False


class _Stdout(io.FileIO):
    transcript: Transcript | None = None

    def write(self, data: Any) -> int:
        try:
            while (count := super().write(data)) is None:
                import select

                select.select([], [self], [])
        except BrokenPipeError:
            # Not an OSError, which libraries swallow, or turn into the status of a failed gate.
            raise SystemExit(PIPE_CLOSED) from None
        if self.transcript:
            self.transcript.add(self.fileno(), memoryview(data)[:count])
        return count


class _Stderr(_Stdout):
    def write(self, data: Any) -> int:
        """Ignores failures, so that a closed stderr does not stop the command."""
        with suppress(OSError, SystemExit):
            return super().write(data)
        if self.transcript:
            self.transcript.has_warnings = True
        return len(data)


def take_over() -> None:
    # A closed descriptor would go to the next file opened, and a library's stray message into that file.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    sys.stdout = _as_text(_Stdout(1, "w", closefd=False), sys.stdout, by_line=os.isatty(1))
    sys.stderr = _as_text(_Stderr(2, "w", closefd=False), sys.stderr, by_line=True)


def start_transcript(most_bytes: int) -> Transcript:
    _Stdout.transcript = Transcript(most_bytes)
    return _Stdout.transcript


def stderr_for_progress() -> TextIO:
    """What is written here is wiped again, so it stays out of the transcript."""
    raw = _Stderr(sys.stderr.fileno(), "w", closefd=False)
    raw.transcript = None
    return _as_text(raw, sys.stderr, by_line=True)


def _as_text(raw: io.FileIO, earlier: TextIO | None, *, by_line: bool) -> TextIO:
    """Always buffered: Python's unbuffered streams drop the rest of a partial write without a word."""
    encoding = earlier.encoding if earlier else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=by_line)
