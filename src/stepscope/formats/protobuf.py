"""The protobuf decoder: many messages of one type, as columns. A reader supplies the field numbers."""

from functools import cached_property

import numpy as np

from stepscope import _native
from stepscope.model.arrays import Array, Floats, Ids, Integers, Mask

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5  # wire types; a tag is a field's number, times 8, plus one of these


class MessageColumns:
    """Nothing is decoded until a field is asked for. A message is read as far as its last good field."""

    def __init__(self, data: Array, start: Integers, end: Integers, owner: Ids, losses: dict[int, int]) -> None:
        self.data, self.start, self.end = data, start, end
        self.owner = owner  # the message that holds each
        self.losses = losses  # the length of what could not be read, by offset; shared by all messages of a file

    @classmethod
    def whole(cls, data: Array) -> "MessageColumns":
        return cls(data, np.zeros(1, np.int64), np.full(1, len(data), np.int64), np.zeros(1, np.int32), {})

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: Array | slice) -> "MessageColumns":
        return MessageColumns(self.data, self.start[rows], self.end[rows], self.owner[rows], self.losses)

    @cached_property
    def _fields(self) -> list[Integers]:
        stopped = np.empty(len(self), np.int64)
        owner, tag, value, end = map(np.asarray, _native.protobuf_fields(self.data, self.start, self.end, stopped))
        broken = stopped != self.end
        self.losses |= zip(stopped[broken].tolist(), (self.end - stopped)[broken].tolist(), strict=True)
        self._note_filler(tag, end)
        return [owner, tag, value, end, stopped]

    def _note_filler(self, tag: Integers, end: Integers) -> None:
        """Records runs of one repeated byte as losses: letters or blanks can decode as valid fields."""
        rows = np.flatnonzero(self.data.take(end - 1) == tag)
        rows = rows[self.data[end[rows] - 2] == tag[rows]]
        firsts, lasts = rows[np.diff(rows, prepend=-2) > 1], rows[np.diff(rows, append=len(tag) + 1) > 1]
        is_run = lasts - firsts >= 2
        for first, last in zip(end[firsts[is_run]].tolist(), end[lasts[is_run]].tolist(), strict=True):
            if np.ptp(self.data[first:last]) == 0:
                self.losses[first] = last - first

    @property
    def are_whole(self) -> Mask:
        whole: Mask = self._fields[-1] == self.end
        return whole

    @property
    def faults(self) -> Integers:
        """The offsets at which messages stopped making sense."""
        stopped: Integers = self._fields[-1][self._fields[-1] != self.end]
        return stopped

    @property
    def field_start(self) -> Integers:
        """Where each message's tag is, given that this takes one byte."""
        return self.start - 2 - np.searchsorted(128 ** np.arange(1, 9), self.end - self.start, "right")

    def have(self, tags: list[int]) -> Mask:
        """Whether each message has each of these tags once."""
        owner, tag, *_ = self._fields
        bit_of_tag = np.zeros(max(tags, default=0) + 2)
        bit_of_tag[tags] = 2.0 ** np.arange(len(tags))
        complete: Mask = np.bincount(owner, bit_of_tag.take(tag, mode="clip"), len(self)) == bit_of_tag.sum()
        return complete

    def given(self, number: int, wire: int = VARINT) -> tuple[Integers, Integers]:
        """The rows of the messages that have this numeric field, and its raw values as int64."""
        owner, tag, value, *_ = self._fields
        rows = np.flatnonzero(tag == number << 3 | wire)
        return owner.take(rows), value.take(rows)

    def integers(self, number: int, absent: int = 0) -> Integers:
        column = np.full(len(self), absent, np.int64)
        owner, value = self.given(number)
        column[owner] = value
        return column

    def floats(self, number: int) -> Floats:
        """A field of 32-bit floats, with NaN where it is absent."""
        column = np.full(len(self), np.nan)
        owner, bits = self.given(number, FIXED32)
        with np.errstate(invalid="ignore"):  # a signalling NaN
            column[owner] = bits.astype(np.uint32).view(np.float32)
        return column

    def repeated(self, number: int) -> "MessageColumns":
        rows = np.flatnonzero(self._fields[1] == number << 3 | BYTES)
        owner, _, size, end = (column.take(rows) for column in self._fields[:4])
        return MessageColumns(self.data, end - size, end, owner, self.losses)

    def single(self, number: int) -> "MessageColumns":
        """The message in this field of each row, which is empty where the field is absent."""
        found = self.repeated(number)
        start, end = np.zeros((2, len(self)), np.int64)
        start[found.owner], end[found.owner] = found.start, found.end
        return MessageColumns(self.data, start, end, np.arange(len(self)), self.losses)

    def texts(self) -> list[str]:
        view = self.data.data
        bounds = list(zip(self.start.tolist(), self.end.tolist(), strict=True))
        texts = [str(view[first:end], "utf-8", "replace") for first, end in bounds]
        for text, (first, end) in zip(texts, bounds, strict=True):
            if "\0\0\0\0" in text or "\ufffd\ufffd\ufffd\ufffd" in text:
                self.losses[first] = end - first
        return texts

    def distinct(self) -> tuple["MessageColumns", Integers]:
        """The messages that differ in their bytes, and each row's index among them."""
        first = np.empty(len(self), np.int64)
        _native.first_equal_bytes(self.data, self.start, self.end, first)
        is_first = first == np.arange(len(self))
        return self[is_first], (np.cumsum(is_first) - 1)[first]
