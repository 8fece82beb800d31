"""Reads and changes a draft's names, arguments and events, with Python work per distinct value and not per event."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from stepscope.formats.cells import SCOPE_BITS, CellEncoder
from stepscope.formats.draft import Draft
from stepscope.model.arguments import Scope
from stepscope.model.arrays import (
    UNKNOWN,
    Array,
    Codes,
    Ids,
    Integers,
    hashed_group_numbers,
    present,
    ranges,
    sequence_keys,
)
from stepscope.model.trace import Events

_Value = TypeVar("_Value")


class Editor(CellEncoder):
    """Edits a draft. New names and cells reach it on `save`, so a draft must have only one editor at a time."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft.arguments)
        self.draft = draft
        self._new_cells: list[Array] = []

    @property
    def events(self) -> Events:
        return self.draft.events

    def store(
        self, count: int, owner: Ids, key: Ids, cell: Integers, scope: Codes | int = 0
    ) -> tuple[Integers, Integers]:
        """Adds `count` sets of arguments, given a row for each member. Returns each set's shape and first cell."""
        order = np.flatnonzero(cell != UNKNOWN)
        order = order[np.argsort(owner[order], kind="stable")]
        members = (key.astype(np.int64) << SCOPE_BITS | scope)[order]
        sizes = np.bincount(owner[order], minlength=count)
        first, hashes = np.cumsum(sizes) - sizes, np.zeros(count, np.uint64)
        if len(members):
            hashes[sizes > 0] = sequence_keys(members, first[sizes > 0])
        group, examples = hashed_group_numbers(hashes)
        shapes = [self.shape(members[first[row] : first[row] + sizes[row]].tolist()) for row in examples]
        stored = len(self.draft.arguments.cells) + sum(map(len, self._new_cells))
        self._new_cells.append(cell[order])
        return np.array(shapes, np.int32)[group], stored + first

    def save(self) -> None:
        cells = self.draft.arguments.cells
        self.draft.arguments = self.arguments(np.concatenate([cells, *self._new_cells]) if self._new_cells else cells)
        self._new_cells = []

    def argument(self, rows: Ids, *keys: str) -> Integers:
        return self.draft.arguments.cells_of(self.events, rows, *keys)

    def integers(self, rows: Ids, *keys: str) -> Integers:
        return self.draft.arguments.integers(self.events, rows, *keys)

    def having(self, rows: Ids, *keys: str) -> Ids:
        kept: Ids = rows[self.argument(rows, *keys) != UNKNOWN]
        return kept

    def named(self, rows: Ids, fits: Callable[[str], Any]) -> Ids:
        return rows[self.draft.names.classify(self.events.name[rows], lambda name: bool(fits(name)), bool)]

    def tracks_of(self, rows: Ids) -> list[int]:
        tracks: list[int] = present(self.events.track[rows], len(self.draft.tracks)).tolist()
        return tracks

    def describe(self, rows: Ids, keys: Sequence[str], meaning: Callable[..., _Value]) -> tuple[Ids, list[_Value]]:
        """Calls `meaning(name, *arguments)` once per distinct row. Returns each row's index, and the results."""
        group, examples = hashed_group_numbers(self.events.name[rows], *(self.argument(rows, key) for key in keys))
        columns = [self.draft.names.take(self.events.name[rows[examples]])]
        for key in keys:
            cells = self.argument(rows[examples], key)
            texts = self.draft.arguments.described(cells, lambda value: "" if value is None else str(value))
            columns.append([text or "" for text in texts])
        return group, [meaning(*each) for each in zip(*columns, strict=True)]

    def rename(self, rows: Ids, group: Ids, names: Iterable[str]) -> None:
        self.events.name[rows] = self.names(names)[group]
        self.save()

    def rewrite_argument(self, key: str, convert: Callable[[str], Any]) -> None:
        """Replaces the argument `key` wherever it is a string. `convert` is called once per distinct string."""
        arguments, rows = self.draft.arguments, np.arange(len(self.events))
        places = replace(arguments, cells=np.arange(len(arguments.cells))).cells_of(self.events, rows, key)
        places = places[places != UNKNOWN]
        if len(places):
            old, inverse = np.unique(arguments.cells[places], return_inverse=True)
            new = self.cells(arguments.described(old, lambda value: convert(value) if isinstance(value, str) else None))
            self.draft.arguments = replace(arguments, cells=arguments.cells.copy())
            self.draft.arguments.cells[places] = np.where(new == UNKNOWN, old, new)[inverse]
            self.save()

    def add_arguments(self, rows: Ids, group: Ids, added: Sequence[Mapping[str, Any]]) -> None:
        """Gives `rows[i]` the arguments `added[group[i]]`. Rows that shared their cells go on sharing them."""
        events, arguments = self.events, self.draft.arguments
        sizes = np.array([len(each) for each in added], np.int64)
        rows, group = rows[sizes[group] > 0], group[sizes[group] > 0]
        if not len(rows):
            return
        # One new set of arguments for each distinct pair of an old set and an addition.
        same, examples = hashed_group_numbers(events.shape[rows], events.first_cell[rows], group)
        shape, first_cell, group = events.shape[rows[examples]], events.first_cell[rows[examples]], group[examples]
        old_sizes, owners = np.diff(arguments.shape_start)[shape], np.arange(len(examples))
        old_members = ranges(arguments.shape_start[shape], old_sizes)
        new_members = ranges((np.cumsum(sizes) - sizes)[group], sizes[group])
        new_keys = self.names(key for each in added for key in each)
        new_cells = self.cells(value for each in added for value in each.values())
        shape, first_cell = self.store(
            len(examples),
            np.append(np.repeat(owners, old_sizes), np.repeat(owners, sizes[group])),
            np.append(arguments.member_key[old_members], new_keys[new_members]),
            np.append(arguments.cells[ranges(first_cell, old_sizes)], new_cells[new_members]),
            np.append(arguments.member_scope[old_members], np.full(len(new_members), Scope.ARGUMENT, np.uint8)),
        )
        events.shape[rows], events.first_cell[rows] = shape[same], first_cell[same]
        self.save()

    def add_events(self, parts: Sequence[Mapping[str, Integers | int]]) -> Ids:
        """Each part has columns of Events, `start` among them. Returns the new ids."""
        first = len(self.events)
        self.draft.append_events([{"shape": self.shape(()), **part} for part in parts])
        self.save()
        return np.arange(first, len(self.events))
