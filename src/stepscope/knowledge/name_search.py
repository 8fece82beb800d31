"""Finds events by a piece of their name, without decoding every name."""

from collections.abc import Iterator

import numpy as np

from stepscope.model.arrays import Ids
from stepscope.model.trace import Trace


class NameSearch:
    """A piece that begins with a line break must begin the name, and one that ends with a line break must end it."""

    def __init__(self, trace: Trace) -> None:
        names, self._column = trace.names, trace.events.name
        self._text = np.insert(names.data, names.offsets, ord("\n")).tobytes().replace(b"\\", b"/")
        self._starts = names.offsets + np.arange(len(names.offsets))  # of the line break before each name

    def rows(self, *pieces: str) -> Ids:
        """The events whose name holds any of the pieces."""
        places = [place for piece in pieces for place in self._places(piece.encode())]
        if not places:
            return np.zeros(0, np.int64)
        is_wanted = np.zeros(len(self._starts), bool)
        is_wanted[np.searchsorted(self._starts, places, "right") - 1] = True
        return np.flatnonzero(is_wanted[self._column])

    def has(self, *pieces: str) -> bool:
        return bool(len(self.rows(*pieces)))

    def has_frame_in(self, *paths: str) -> bool:
        """Whether a Python frame's file is at or under one of these paths, wherever its package is installed."""
        return self.has(*(lead + path for path in paths for lead in "\n/"))

    def _places(self, piece: bytes) -> Iterator[int]:
        place = -1
        while (place := self._text.find(piece, place + 1)) >= 0:
            yield place
