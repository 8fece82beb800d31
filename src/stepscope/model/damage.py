"""Every kind of repair or loss that reading can meet."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stepscope.model.arrays import Codes, Integers
from stepscope.model.kinds import Labelled
from stepscope.model.message import say


class Damage(Labelled):
    # The scanner's kinds come first, in the order of FaultKind in native/records.hpp.
    INVALID_UTF8 = 0
    CONTROL_CHARACTER = 1
    UNESCAPED_QUOTE = 2
    BACKSLASH = 3
    BAD_VALUE = 4
    PUNCTUATION = 5
    ENCODING = 6
    TRUNCATED = 7
    UNREADABLE_TEXT = 8
    NOT_AN_EVENT = 9
    TRAILING_DATA = 10
    PADDING = 11
    CUT_COMPRESSION = 12
    CORRUPT_COMPRESSION = 13
    IMPOSSIBLE_START = 14
    IMPOSSIBLE_DURATION = 15
    UNPAIRED = 16
    OVERLONG_KERNEL = 17
    SKIPPED_ROW = 18

    @property
    def severity(self) -> str:
        return "repaired" if self in _REPAIRED else "lost" if self in _LOST else "suspect"

    @property
    def remedy(self) -> str:
        return (_REPAIRED | _LOST | _SUSPECT)[self]


# What was done about each kind, by severity.
_REPAIRED = {
    Damage.INVALID_UTF8: say("Bytes that are not valid text became U+FFFD; the rest of the string is kept."),
    Damage.CONTROL_CHARACTER: say("A raw control character is kept as part of its string."),
    Damage.UNESCAPED_QUOTE: say("Quotes that the writer did not escape are kept as part of their string."),
    Damage.BACKSLASH: say("The string has an illegal escape, so all its backslashes are read literally."),
    Damage.BAD_VALUE: say("An empty or non-finite value is read as null, and any other bare word as text."),
    Damage.PUNCTUATION: say("A stray or missing comma, quote or bracket was put right."),
    Damage.ENCODING: say("The file has a byte-order mark or is not UTF-8, which strict parsers refuse."),
    Damage.PADDING: say("Zeros follow the end of the trace. Nothing is lost."),
}
_LOST = {
    Damage.TRUNCATED: say("The file stops early. Every complete event before the cut is kept."),
    Damage.UNREADABLE_TEXT: say("Text past repair was skipped, and reading resumed at the next event or field."),
    Damage.NOT_AN_EVENT: say("An entry of the event list has no phase, so it is in no table."),
    Damage.TRAILING_DATA: say("Data follows the end of the trace, and was not read."),
    Damage.CUT_COMPRESSION: say("The compressed stream stops early, so its checksum could not be checked."),
    Damage.CORRUPT_COMPRESSION: say("The compressed stream is corrupt. Text is kept up to the first sign of that."),
    Damage.IMPOSSIBLE_START: say("The start is zero or missing. The event is counted, but has no place in time."),
    Damage.IMPOSSIBLE_DURATION: say(
        "The duration is negative, missing or over 11 days, so the event's end is unknown."
    ),
    Damage.UNPAIRED: say("A begin has no end, or an end no begin, so the event's duration is unknown."),
    Damage.SKIPPED_ROW: say("A row of the table lacks a cell that is needed, or has too many. It was not read."),
}
_SUSPECT = {
    Damage.OVERLONG_KERNEL: say("Device work outlasts later work on its own stream. It is kept as recorded."),
}


@dataclass(frozen=True)
class Faults:
    """One row per repair or loss. Offsets count bytes of the decompressed UTF-8 text, and are -1 if unknown."""

    kind: Codes
    offset: Integers
    length: Integers

    @classmethod
    def none(cls) -> Self:
        return cls(np.zeros(0, np.uint8), np.zeros(0, np.int64), np.zeros(0, np.int64))

    def plus(self, kind: Damage, offsets: Integers | list[int]) -> "Faults":
        """Adds faults that have a place but no extent."""
        count = len(offsets)
        if not count:
            return self
        return Faults(
            np.concatenate([self.kind, np.full(count, kind, np.uint8)]),
            np.concatenate([self.offset, np.asarray(offsets, np.int64)]),
            np.concatenate([self.length, np.zeros(count, np.int64)]),
        )

    def tally(self) -> list[tuple[Damage, int, int | None]]:
        """Each kind that occurs, with its count and first offset."""
        rows = []
        for kind in np.flatnonzero(np.bincount(self.kind)):
            offsets = self.offset[self.kind == kind]
            placed = offsets[offsets >= 0]
            rows.append((Damage(int(kind)), len(offsets), int(placed.min()) if len(placed) else None))
        return rows
