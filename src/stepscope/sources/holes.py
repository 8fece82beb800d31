"""Finds what a crashed file server leaves in place of data: long runs of one byte."""

import numpy as np

_RULERS = b"=-_*#"  # which intact text may repeat
_WORD = 8
_LEAST_WORDS = 5  # which any run of 47 bytes holds
_WORDS_AT_ONCE = 1 << 20
_EVERY_BYTE = np.uint64(0x0101010101010101)


def find_holes(data: bytes, harmless: bytes = b"") -> list[tuple[int, int]]:
    """The start and end of each run of about 40 equal bytes or more, but for rulers and `harmless` bytes."""
    words = np.frombuffer(data, np.uint64, len(data) // _WORD)
    runs: list[tuple[int, int]] = []
    for first in range(0, len(words), _WORDS_AT_ONCE):
        part = words[first : first + _WORDS_AT_ONCE + 1]
        at = np.flatnonzero(part[1:] == part[:-1])
        at = at[part[at] == (part[at] & np.uint64(0xFF)) * _EVERY_BYTE] + first
        starts, ends = at[np.diff(at, prepend=-2) > 1], at[np.diff(at, append=len(words) + 1) > 1] + 2
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            runs.append((runs.pop()[0] if runs and runs[-1][1] > start else start, end))
    long = (_widened(data, start * _WORD, end * _WORD) for start, end in runs if end - start >= _LEAST_WORDS)
    return [(start, end) for start, end in long if data[start] not in _RULERS + harmless]


def _widened(data: bytes, start: int, end: int) -> tuple[int, int]:
    byte, before, after = data[start : start + 1], data[max(start - _WORD, 0) : start], data[end : end + _WORD]
    return start - len(before) + len(before.rstrip(byte)), end + len(after) - len(after.lstrip(byte))
