"""Fills a draft from columns, for readers of anything but Chrome trace JSON."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from stepscope.formats.cells import SCOPE_BITS, ArgumentColumn, CellEncoder
from stepscope.formats.cells import Coded as Coded
from stepscope.formats.draft import EVENT_TYPES, MARK_TYPES, Draft
from stepscope.model.arrays import UNKNOWN, Array, Ids, Times, group_numbers
from stepscope.model.trace import Events, Marks, Track
from stepscope.sources.scratch import Scratch

ArgumentColumns = Mapping[str, ArgumentColumn]
_Value = Array | int  # a column, or one value for every row


class Builder(CellEncoder):
    def __init__(self, scratch: Scratch) -> None:
        super().__init__()
        self.tracks: list[Track] = []
        self.track_ids: dict[Hashable, int] = {}  # by the label and keys given to `tracks_for`
        self._scratch = scratch
        self._events: list[dict[str, Array]] = []
        self._marks: list[dict[str, Array]] = []
        self._cells = [np.zeros(0, np.int64)]
        self._held_bytes = 0
        self._spare: Array = np.zeros(0, np.uint8)

    def add_track(self, track: Track) -> int:
        self.tracks.append(track)
        return len(self.tracks) - 1

    def tracks_for(self, label: str, make: Callable[..., Track], *keys: Array) -> Array:
        """Each row's track id. `make(*key)` creates a track when a key is first seen under this `label`."""
        distinct = Coded.of_rows(lambda *key: (label, *key), *keys)
        for key in distinct.values:
            if key not in self.track_ids:
                self.track_ids[key] = self.add_track(make(*key[1:]))
        return np.array([self.track_ids[key] for key in distinct.values], np.int32).take(distinct.codes)

    def add_events(self, start: Times, arguments: ArgumentColumns | None = None, **columns: _Value) -> Ids:
        """`columns` are those of Events: track, name, duration and kind, and any others. Returns the new ids."""
        first = sum(len(part["start"]) for part in self._events)
        defaults = {"category": 0, "offset": -1, "role": 0, "family": 0}
        self._events.append(self._part(EVENT_TYPES, start, arguments, defaults | columns))
        return np.arange(first, first + len(start))

    def add_marks(self, start: Times, phase: str, arguments: ArgumentColumns | None = None, **columns: _Value) -> None:
        """`columns` are those of Marks: track and name, and perhaps category."""
        self._marks.append(self._part(MARK_TYPES, start, arguments, {"category": 0, "phase": ord(phase)} | columns))

    def draft(self) -> Draft:
        arguments = self.arguments(self._joined(self._cells, np.int64))
        events, marks = (
            {name: self._joined([part[name] for part in parts], dtype) for name, dtype in types.items()}
            for parts, types in ((self._events, EVENT_TYPES), (self._marks, MARK_TYPES))
        )
        return Draft(arguments, Events(**events), Marks(**marks), self.tracks, self._scratch)

    def _joined(self, parts: list[Array], dtype: Any) -> Array:
        return np.concatenate([np.zeros(0, dtype), *parts], out=self._scratch.empty(sum(map(len, parts)), dtype))

    def _part(
        self, types: Mapping[str, Any], start: Times, arguments: ArgumentColumns | None, columns: Mapping[str, _Value]
    ) -> dict[str, Array]:
        shape, first_cell = self._add_arguments(len(start), arguments or {})
        values = {**columns, "start": start, "shape": shape, "first_cell": first_cell}
        return {
            name: np.broadcast_to(self._kept(np.asarray(values[name], dtype)), len(start))
            for name, dtype in types.items()
        }

    def _kept(self, column: Array) -> Array:
        """Returns the column itself, or a copy in a scratch file once the batches so far exceed the memory budget."""
        self._held_bytes += column.nbytes
        if self._held_bytes <= self._scratch.spill_bytes or not column.ndim:
            return column
        if len(self._spare) < column.nbytes:
            self._spare = self._scratch.empty(max(column.nbytes, self._scratch.spill_bytes // 2), np.uint8)
        kept = self._spare[: column.nbytes].view(column.dtype)
        kept[:] = column
        self._spare = self._spare[-(-column.nbytes // 8) * 8 :]
        return kept

    def _add_arguments(self, count: int, arguments: ArgumentColumns) -> tuple[_Value, _Value]:
        if not arguments or not count:
            return 0, 0
        cells = np.stack([self.cells(column) for column in arguments.values()], axis=1)
        has = cells != UNKNOWN
        members = self.names(arguments).astype(np.int64) << SCOPE_BITS
        pattern, examples = group_numbers(*np.packbits(has, axis=1).T)
        shapes = [self.shape(members[has[row]].tolist()) for row in examples]
        sizes = has.sum(axis=1)
        first_cell = sum(map(len, self._cells)) + np.cumsum(sizes) - sizes
        self._cells.append(self._kept(cells[has]))
        return np.array(shapes)[pattern], first_cell
