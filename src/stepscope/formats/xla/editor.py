"""Reads and changes a draft's names and arguments, once for each distinct value and never for each event."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np

from stepscope.formats.draft import Draft
from stepscope.model.arguments import Arguments
from stepscope.model.arrays import UNKNOWN, Array, follow, latest_match, present, ranges, sequence_keys
from stepscope.model.trace import Events

LARGEST_CELL = 10**18
ROUNDING_NS = 2  # times are in picoseconds, and the JSON's starts and durations are rounded apart
_Value = TypeVar("_Value")


def distinct(*columns: Array) -> tuple[Array, Array]:
    """As `group_numbers`, but by a hash: one sort, however many columns there are."""
    mixed = np.zeros(len(columns[0]), np.uint64)
    for column in (each for each in columns if len(each) and each.min() != each.max()):
        mixed = (mixed ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    kinds = np.unique(mixed)
    group, examples = np.searchsorted(kinds, mixed), np.empty(len(kinds), np.int64)
    examples[group[::-1]] = np.arange(len(group))[::-1]
    return group, examples


def in_order(events: Events, rows: Array, lane: Array) -> Array:
    """The order of `rows` by lane and time, the longer first."""
    return np.lexsort((-events.duration[rows], events.start[rows], lane))


def outermost(events: Events, rows: Array) -> Array:
    """Those of `rows` that start inside no other on their track, by track and time."""
    rows = events.timed(rows)
    rows = rows[in_order(events, rows, events.track[rows])]
    parts = np.split(rows, np.flatnonzero(np.diff(events.track[rows])) + 1)
    reached = [np.append(UNKNOWN, np.maximum.accumulate(events.end(part)))[:-1] for part in parts]
    kept: Array = rows[events.start[rows] >= np.concatenate(reached)]
    return kept


def holders(events: Events, outer: Array, rows: Array) -> Array:
    """For each of `rows`, the one of `outer` that it starts in, else -1. Those of `outer` do not overlap."""
    found = follow(
        outer, latest_match(events.track[outer], events.start[outer], events.track[rows], events.start[rows])
    )
    return np.where(events.start[rows] < events.end(found), found, -1)


class Editor:
    """What is added reaches the draft on `save`."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        texts = draft.names.take(np.arange(len(draft.names)))
        self._names = dict(zip(reversed(texts), reversed(range(len(texts))), strict=True))
        self._values: dict[str, int] = {}
        self._shapes: dict[tuple[int, ...], int] = {}
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._new_names: list[str] = []
        self._new_values: list[str] = []
        self._new_shapes: list[tuple[int, ...]] = []
        self._cells = [self.draft.arguments.cells]

    @property
    def events(self) -> Events:
        return self.draft.events

    def name(self, text: str) -> int:
        if text not in self._names:
            self._names[text] = len(self.draft.names) + len(self._new_names)
            self._new_names.append(text)
        return self._names[text]

    def names(self, texts: Iterable[str]) -> Array:
        return np.array([self.name(text) for text in texts], np.int32)

    def cells(self, values: Iterable[Any]) -> Array:
        return np.array([self._cell(value) for value in values], np.int64)

    def _cell(self, value: Any) -> int:
        if type(value) is int and abs(value) < LARGEST_CELL:
            return value * 2
        if value is None or (isinstance(value, float) and not np.isfinite(value)):
            return UNKNOWN
        if (text := json.dumps(value, ensure_ascii=False)) not in self._values:
            self._values[text] = len(self.draft.arguments.values) + len(self._new_values)
            self._new_values.append(text)
        return self._values[text] * 2 + 1

    def store(self, count: int, owner: Array, key: Array, cell: Array) -> tuple[Array, Array]:
        """The shapes and first cells of `count` sets of arguments, given a row for each member."""
        order = np.flatnonzero(cell != UNKNOWN)
        order = order[np.argsort(owner[order], kind="stable")]
        key, sizes = key[order], np.bincount(owner[order], minlength=count)
        first, hashes = np.cumsum(sizes) - sizes, np.zeros(count, np.uint64)
        if len(key):
            hashes[sizes > 0] = sequence_keys(key, first[sizes > 0])
        group, examples = distinct(hashes)
        shapes = [self._shape(tuple(key[first[row] : first[row] + sizes[row]].tolist())) for row in examples]
        stored = sum(map(len, self._cells))
        self._cells.append(cell[order])
        return np.array(shapes, np.int32)[group], stored + first

    def _shape(self, keys: tuple[int, ...]) -> int:
        if keys not in self._shapes:
            self._shapes[keys] = len(self.draft.arguments.shape_start) - 1 + len(self._new_shapes)
            self._new_shapes.append(keys)
        return self._shapes[keys]

    def save(self) -> None:
        draft, old, shapes = self.draft, self.draft.arguments, self._new_shapes
        draft.names = draft.names.plus(self._new_names)
        # Of a key that is given twice, the later counts. The earlier gets Scope::replaced of native/records.hpp.
        last = ({key: at for at, key in enumerate(shape)} for shape in shapes)
        scopes = [2 * (own[key] != at) for shape, own in zip(shapes, last, strict=True) for at, key in enumerate(shape)]
        draft.arguments = Arguments(
            np.concatenate(self._cells) if len(self._cells) > 1 else old.cells,
            np.append(old.shape_start, old.shape_start[-1] + np.cumsum([*map(len, shapes)], dtype=np.int64)),
            np.append(old.member_key, np.array([key for shape in shapes for key in shape], np.int32)),
            np.append(old.member_scope, np.array(scopes, np.uint8)),
            draft.names,
            old.values.plus(self._new_values),
        )
        self._start_afresh()

    def argument(self, rows: Array, *keys: str) -> Array:
        return self.draft.arguments.cells_of(self.events, rows, *keys)

    def integers(self, rows: Array, *keys: str) -> Array:
        return self.draft.arguments.integers(self.events, rows, *keys)

    def having(self, rows: Array, *keys: str) -> Array:
        kept: Array = rows[self.argument(rows, *keys) != UNKNOWN]
        return kept

    def named(self, rows: Array, fits: Callable[[str], Any]) -> Array:
        kept: Array = rows[self.draft.names.classify(self.events.name[rows], lambda name: bool(fits(name)), bool)]
        return kept

    def on_tracks(self, tracks: Iterable[int]) -> Array:
        is_wanted = np.zeros(len(self.draft.tracks), bool)
        is_wanted[list(tracks)] = True
        return np.flatnonzero(is_wanted[self.events.track])

    def tracks_of(self, rows: Array) -> list[int]:
        tracks: list[int] = present(self.events.track[rows], len(self.draft.tracks)).tolist()
        return tracks

    def describe(self, rows: Array, keys: Sequence[str], meaning: Callable[..., _Value]) -> tuple[Array, list[_Value]]:
        """`meaning` of the name and of those arguments, as texts; and which of the results each row has."""
        group, examples = distinct(self.events.name[rows], *(self.argument(rows, key) for key in keys))
        columns = [self.draft.names.take(self.events.name[rows[examples]])]
        for key in keys:
            cells, inverse = np.unique(self.argument(rows[examples], key), return_inverse=True)
            texts = ["" if value is None else str(value) for value in map(self.draft.arguments.value, cells.tolist())]
            columns.append([texts[index] for index in inverse.tolist()])
        return group, [meaning(*each) for each in zip(*columns, strict=True)]

    def rename(self, rows: Array, group: Array, names: Iterable[str]) -> None:
        self.events.name[rows] = self.names(names)[group]
        self.save()

    def add_arguments(self, rows: Array, group: Array, added: Sequence[Mapping[str, Any]]) -> None:
        """Gives each row the arguments of its group."""
        events, arguments = self.events, self.draft.arguments
        sizes = np.array([len(each) for each in added], np.int64)
        rows, group = rows[sizes[group] > 0], group[sizes[group] > 0]
        if not len(rows):
            return
        same, examples = distinct(events.shape[rows], events.first_cell[rows], group)
        own, group = rows[examples], group[examples]
        row, key, cell = arguments.members(events, own)
        place = np.zeros(len(events), np.int64)
        place[own] = np.arange(len(own))
        new = ranges((np.cumsum(sizes) - sizes)[group], sizes[group])
        shape, first_cell = self.store(
            len(own),
            np.append(place[row], np.repeat(np.arange(len(own)), sizes[group])),
            np.append(key, self.names(key for each in added for key in each)[new]),
            np.append(cell, self.cells(value for each in added for value in each.values())[new]),
        )
        events.shape[rows], events.first_cell[rows] = shape[same], first_cell[same]
        self.save()

    def add_events(self, parts: Sequence[Mapping[str, Array | int]]) -> Array:
        """Each part has columns of Events, `start` among them. Returns the new ids."""
        events, defaults = self.events, {"offset": -1, "shape": self._shape(())}
        columns = {each.name: getattr(events, each.name) for each in fields(events)}
        joined = {}
        for name in ("track", "name", "category", "start", "duration", "shape", "first_cell", "offset", "kind"):
            values = (np.broadcast_to(part.get(name, defaults.get(name, 0)), np.shape(part["start"])) for part in parts)
            joined[name] = np.concatenate([columns[name], *values], dtype=columns[name].dtype, casting="unsafe")
        count = len(joined["start"]) - len(events)
        joined |= {name: np.append(columns[name], np.zeros(count, np.uint8)) for name in ("role", "family")}
        self.draft.events = Events(**joined)
        self.save()
        return np.arange(len(events), len(events) + count)
