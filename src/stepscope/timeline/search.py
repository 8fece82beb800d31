"""The slices whose names hold a text."""

from dataclasses import dataclass

import numpy as np

from stepscope.model.arrays import Array, Ids, Times
from stepscope.model.texts import Texts
from stepscope.timeline.index import SliceIndex


@dataclass(frozen=True)
class SearchResult:
    names: Ids  # a mask over the trace's names
    ids: Ids  # in order of time
    starts: Times
    longest: int  # a place in `ids`; slices whose whole name is the text come first


def search(index: SliceIndex, text: str) -> SearchResult:
    wanted = text.encode(errors="replace")
    names = _containing(index.trace.names, wanted)
    at = np.flatnonzero(names[index.column("name", index.ids)])
    at = at[np.argsort(index.starts[at], kind="stable")]
    ids = index.ids[at]
    lengths = index.lengths(ids)
    if (is_whole := np.diff(index.trace.names.offsets)[index.column("name", ids)] == len(wanted)).any():
        lengths[~is_whole] = -1
    return SearchResult(names, ids, index.starts[at], int(np.argmax(lengths)) if len(ids) else 0)


def _containing(names: Texts, wanted: bytes) -> Array:
    """The case of ASCII letters is ignored."""
    data = np.frombuffer(names.data.tobytes().lower(), np.uint8)
    starts = np.flatnonzero(data == wanted.lower()[0])
    owner = np.searchsorted(names.offsets, starts, "right") - 1
    starts = starts[starts + len(wanted) <= names.offsets[owner + 1]]
    for position, byte in enumerate(wanted.lower()):
        starts = starts[data[starts + position] == byte]
    found = np.zeros(len(names), bool)
    found[np.searchsorted(names.offsets, starts, "right") - 1] = True
    return found
