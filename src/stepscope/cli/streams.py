"""Standard streams that behave the same whether they are closed, full, unbuffered or non-blocking."""

import io
import os
import sys
from contextlib import suppress
from typing import Any, TextIO

PIPE_CLOSED = 141


class _Stdout(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            while (count := super().write(data)) is None:
                import select

                select.select([], [self], [])
        except BrokenPipeError:
            # Not an OSError, which libraries swallow, or turn into the status of a failed gate.
            raise SystemExit(PIPE_CLOSED) from None
        return count


class _Stderr(_Stdout):
    def write(self, data: Any) -> int:
        """Ignores failures, so that a closed stderr does not stop the command."""
        with suppress(OSError, SystemExit):
            return super().write(data)
        return len(data)


def take_over() -> None:
    # A closed descriptor would go to the next file opened, and a library's stray message into that file.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    sys.stdout = _as_text(_Stdout(1, "w", closefd=False), sys.stdout, by_line=os.isatty(1))
    sys.stderr = _as_text(_Stderr(2, "w", closefd=False), sys.stderr, by_line=True)


def _as_text(raw: io.FileIO, earlier: TextIO | None, *, by_line: bool) -> TextIO:
    """Always buffered: Python's unbuffered streams drop the rest of a partial write without a word."""
    encoding = earlier.encoding if earlier else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=by_line)
