"""A place in the user's own code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceLine:
    file: str  # relative to the source root if it was found there, else as the trace names it
    line: int
    function: str | None
    text: str | None = None  # the line, if it could be read and still matches the trace
    # The span to underline in `text`, in characters from 0.
    column: int | None = None
    end_column: int | None = None
