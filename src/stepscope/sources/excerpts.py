"""Finds the line, the column and the surrounding text of byte spans, in one pass over a stream."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_CONTEXT_BYTES = 160
_LONGEST_SPAN = 400


@dataclass(frozen=True)
class Excerpt:
    """Part of one line. Bytes that are not UTF-8 appear as the surrogates of `surrogateescape`."""

    line: int
    column: int  # in characters, from 1
    before: str
    span: str
    after: str


def excerpts(chunks: Iterator[bytes], spans: Iterable[tuple[int, int]]) -> Iterator[Excerpt]:
    """One excerpt per (offset, length), which must come in order of offset."""
    text, text_offset = b"", 0
    counter, counted = _Position(), 0
    for offset, length in spans:
        length = min(length, _LONGEST_SPAN)
        while text_offset + len(text) < offset + length + _CONTEXT_BYTES:
            chunk = next(chunks, None)
            if chunk is None:
                break
            dropped = max(min(len(text), offset - text_offset) - _CONTEXT_BYTES, 0)
            counter.advance(text[counted:dropped])
            text, text_offset, counted = text[dropped:] + chunk, text_offset + dropped, max(counted - dropped, 0)
        at = min(offset - text_offset, len(text))
        counter.advance(text[counted:at])
        counted = at
        before = text[max(at - _CONTEXT_BYTES, 0) : at].rpartition(b"\n")[2]
        after = text[at + length : at + length + _CONTEXT_BYTES].partition(b"\n")[0].removesuffix(b"\r")
        if len(before) == _CONTEXT_BYTES:
            before = before.lstrip(bytes(range(0x80, 0xC0)))
        yield Excerpt(
            counter.line,
            counter.column,
            before.decode(errors="surrogateescape"),
            text[at : at + length].decode(errors="surrogateescape"),
            codecs.utf_8_decode(after, "surrogateescape", len(after) < _CONTEXT_BYTES)[0],
        )


class _Position:
    def __init__(self) -> None:
        self.line = self.column = 1
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")

    def advance(self, text: bytes) -> None:
        if (last_break := text.rfind(b"\n")) >= 0:
            self.line += text.count(b"\n")
            self.column = 1
            self._decoder.reset()
        self.column += len(self._decoder.decode(text[last_break + 1 :]))
