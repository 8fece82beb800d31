"""A table of texts under a header, and how to know that header."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from stepscope.model.arrays import Array, Integers, Mask

HEADER_WITHIN_ROWS = 50


def key_of(heading: str) -> str:
    """One spelling for `Duration (us)`, `duration_usec` and `Duration [µs]`."""
    words = re.findall(r"[a-z0-9]+", heading.casefold().replace("\u03bc", "u"))
    return "".join("us" if word == "usec" else word for word in words)


@dataclass(frozen=True)
class Header:
    """What marks a table: for each column that it must have, the headings that may stand for it."""

    columns: tuple[tuple[str, ...], ...]

    def fits(self, row: Iterable[str]) -> bool:
        keys = set(map(key_of, row))
        return all(keys & set(map(key_of, headings)) for headings in self.columns)

    def may_be_in(self, text: bytes) -> bool:
        """Whether `text` may hold this header: a test cheap enough for every file of a directory."""
        text = text.lower()

        def is_there(heading: str) -> bool:
            words = re.split(r"[(\[]", heading.lower())[0].split()  # without the unit, which has many spellings
            return bool(re.search("[ _-]*".join(words).encode(), text))

        return all(any(map(is_there, headings)) for headings in self.columns)


@dataclass(frozen=True)
class Cells:
    """One column. Most repeat a few texts, so each row is an index into the distinct ones."""

    codes: Integers
    texts: list[str]

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Cells":
        pool: dict[str, int] = {}
        return cls(np.array([pool.setdefault(text.strip(), len(pool)) for text in texts], np.int32), list(pool))

    def each(self, values: Sequence[object] | Integers) -> Array:
        """Spreads one value per distinct text over the rows."""
        return np.asarray(values)[self.codes] if len(values) else np.zeros(0, np.int64)

    def where(self, text: str) -> Mask:
        found: Mask = self.codes == (self.texts.index(text) if text in self.texts else -1)
        return found


@dataclass
class Sheet:
    path: str
    headings: list[str]
    columns: list[Cells]
    # False for CSV with another separator than the comma, where `1.234` may well be over a thousand.
    favours_decimal_point: bool = True
    is_workbook: bool = False
    skipped_rows: int = 0  # with more cells than the header
    is_cut: bool = False
    holes: list[int] = field(default_factory=list)  # the length of each, with the rows that it touches
    remarks: list[str] = field(default_factory=list)  # what had to be assumed

    def __len__(self) -> int:
        return len(self.columns[0].codes)

    def heading(self, *headings: str) -> str | None:
        """The file's own spelling of the first of `headings` that it has."""
        keys = [key_of(heading) for heading in self.headings]
        return next((self.headings[keys.index(key)] for key in map(key_of, headings) if key in keys), None)

    def column(self, *headings: str) -> Cells:
        """The column under one of these headings, or empty cells if there is none."""
        heading = self.heading(*headings)
        return self.columns[self.headings.index(heading)] if heading else Cells(np.zeros(len(self), np.int32), [""])

    @cached_property
    def has_data(self) -> Mask:
        """False for blank rows, and for the header where it is repeated."""
        is_blank, is_header = np.ones(len(self), bool), np.ones(len(self), bool)
        for heading, column in zip(self.headings, self.columns, strict=True):
            is_blank &= column.where("")
            is_header &= column.where(heading)
        return ~(is_blank | is_header)
