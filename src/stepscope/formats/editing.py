"""Adds to a draft's names, arguments and events, for a dialect that leaves some of its meaning in text."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from stepscope.formats.draft import Draft
from stepscope.model.arguments import Scope, parse_json
from stepscope.model.arrays import UNKNOWN, Array, group_numbers, ranges
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Events


def add_names(draft: Draft, texts: Iterable[str]) -> Array:
    """The id of each text. Few of them should be distinct."""
    texts = list(texts)
    ids = {text: draft.names.find(text) for text in dict.fromkeys(texts)}
    if new := [text for text, found in ids.items() if found < 0]:
        ids |= {text: len(draft.names) + place for place, text in enumerate(new)}
        draft.names = draft.names.plus(new)
        draft.arguments = replace(draft.arguments, keys=draft.names)
    return np.array([ids[text] for text in texts], np.int32)


def as_cells(draft: Draft, values: Iterable[Any]) -> Array:
    """A cell for each JSON value, and UNKNOWN for None."""
    pool, first = dict[str, int](), len(draft.arguments.values)

    def cell(value: Any) -> int:
        if value is None:
            return UNKNOWN
        if type(value) is int and abs(value) < 10**18:
            return value * 2
        return pool.setdefault(json.dumps(value), first + len(pool)) * 2 + 1

    cells = np.array([cell(value) for value in values], np.int64)
    draft.arguments = replace(draft.arguments, values=draft.arguments.values.plus(pool))
    return cells


def rewrite_argument(draft: Draft, key: str, convert: Callable[[str], Any]) -> None:
    """Replaces an argument wherever it is a string. `convert` is called once per distinct one."""
    arguments, events = draft.arguments, draft.events
    places = replace(arguments, cells=np.arange(len(arguments.cells))).cells_of(events, np.arange(len(events)), key)
    places = places[places != UNKNOWN]
    places = places[arguments.cells[places] & 1 == 1]
    if len(places):
        distinct, inverse = np.unique(arguments.cells[places] >> 1, return_inverse=True)
        values = map(parse_json, arguments.values.take(distinct))
        new = as_cells(draft, (convert(value) if isinstance(value, str) else value for value in values))
        cells = arguments.cells.copy()
        cells[places] = np.where(new == UNKNOWN, distinct * 2 + 1, new)[inverse]
        draft.arguments = replace(draft.arguments, cells=cells)


def add_arguments(draft: Draft, rows: Array, columns: Mapping[str, Array]) -> None:
    """Each column holds a cell for each of `rows`, or UNKNOWN to leave the argument out."""
    if not len(rows):
        return
    keys = add_names(draft, columns)
    arguments, events = draft.arguments, draft.events
    added = np.stack(list(columns.values()), axis=1)
    has = added != UNKNOWN
    group, examples = group_numbers(events.shape[rows], *has.T)
    member_keys, scopes = [], []
    for shape, wanted in zip(events.shape[rows[examples]].tolist(), has[examples], strict=True):
        members = slice(*arguments.shape_start[shape : shape + 2])
        member_keys.append(np.append(arguments.member_key[members], keys[wanted]))
        scopes.append(np.append(arguments.member_scope[members], np.full(wanted.sum(), Scope.ARGUMENT, np.uint8)))

    old, new = np.diff(arguments.shape_start)[events.shape[rows]], has.sum(axis=1)
    first = len(arguments.cells) + np.cumsum(old + new) - (old + new)
    cells = np.append(arguments.cells, np.zeros((old + new).sum(), np.int64))
    cells[ranges(first, old)] = arguments.cells[ranges(events.first_cell[rows], old)]
    cells[ranges(first + old, new)] = added[has]
    events.shape[rows], events.first_cell[rows] = len(arguments.shape_start) - 1 + group, first
    starts = arguments.shape_start[-1] + np.cumsum([len(each) for each in member_keys])
    draft.arguments = replace(
        arguments,
        cells=cells,
        shape_start=np.append(arguments.shape_start, starts).astype(arguments.shape_start.dtype),
        member_key=np.concatenate([arguments.member_key, *member_keys]).astype(arguments.member_key.dtype),
        member_scope=np.concatenate([arguments.member_scope, *scopes]).astype(arguments.member_scope.dtype),
    )


def add_events(draft: Draft, name: str, kind: Kind, role: Role, track: Array, start: Array, duration: Array) -> None:
    """Events that are not in the file, and have no arguments."""
    if not len(start):
        return
    given = {"name": add_names(draft, [name])[0], "kind": kind, "role": role, "offset": -1}
    shapes = draft.arguments.shape_start
    draft.arguments = replace(draft.arguments, shape_start=np.append(shapes, shapes[-1:]))
    given |= {"track": track, "start": start, "duration": duration, "shape": len(shapes) - 1}
    columns = {each.name: getattr(draft.events, each.name) for each in fields(Events)}
    draft.events = Events(
        **{
            key: np.append(column, np.broadcast_to(np.asarray(given.get(key, 0), column.dtype), len(start)))
            for key, column in columns.items()
            if len(column)
        }
    )
