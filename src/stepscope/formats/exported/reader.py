"""Reads the JSON that `export` writes, whose extra fields record each event's kind and links."""

import json
import re
import types
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.draft import LATEST_NS, Draft
from stepscope.formats.exported import FORMAT
from stepscope.model import export_fields
from stepscope.model.arguments import Scope, parse_json
from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, Mask, follow, latest_match
from stepscope.model.format import GENERIC_FORMAT, Probe
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.texts import Texts
from stepscope.model.trace import Capture, Device, Events, Links, Marks, Memory, Trace, Track
from stepscope.sources.content import Content

_Plain = TypeVar("_Plain")


def probe(content: Content) -> Probe | None:
    opening = rb'\s*\{\s*"%b"\s*:\s*\{[^{}]*?(?:"rank"\s*:\s*(\d{1,9})\s*)?\}' % export_fields.MARK.encode()
    if not (found := re.match(opening, content.head)):
        return None
    return Probe(FORMAT.name, rank=int(found[1]) if found[1] else None, has_several_workers=not found[1])


def claims(draft: JsonDraft) -> bool:
    return (draft.field(export_fields.MARK, dict) or {}).get("version") == export_fields.VERSION


def read(draft: JsonDraft) -> list[tuple[Trace, Links]]:
    """Returns no trace if the export was cut or edited so that its description is wrong. Other readers then try."""
    try:
        return [_read_trace(draft, description) for description in draft.field(export_fields.TRACES, list) or []]
    except _BadDescription:
        return []


class _BadDescription(Exception):
    """The file's description of itself is not what `export` wrote."""


def _checked(value: Any, expected: Any) -> Any:
    """Converts a JSON value to the type `expected`, or raises _BadDescription."""
    origin, inner = get_origin(expected), get_args(expected)
    if isinstance(expected, type) and is_dataclass(expected) and isinstance(value, dict):
        given = {each.name: _checked(value[each.name], each.type) for each in fields(expected) if each.name in value}
        try:
            return expected(**given)
        except TypeError:
            raise _BadDescription from None
    if origin is types.UnionType:
        return None if value is None else _checked(value, inner[0])
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_checked(each, inner[0]) for each in value)
    if origin is dict and isinstance(value, dict):
        return {key: _checked(each, inner[1]) for key, each in value.items()}
    if expected is Any or (type(value) is expected and (expected is not int or abs(value) < LATEST_NS)):
        return value
    raise _BadDescription


def _read_trace(draft: JsonDraft, description: Any) -> tuple[Trace, Links]:
    def given(key: str, expected: Any) -> Any:
        return _checked(_checked(description, dict).get(key), expected)

    tracks, capture = given("tracks", list[Track]), given("capture", Capture)
    # Lanes go back to their tracks. Those of the file's other traces get -1.
    homes = {
        str(tid): number
        for number, track in enumerate(given("tracks", list[dict[str, Any]]))
        for tid in _checked(track.get("tids"), list[int])
    }
    home = np.array([homes.get(track.thread, -1) for track in draft.tracks], np.int32)
    # `Draft.finish` takes times as a producer writes them.
    shift = (capture.origin_ns or 0) - given("shift_ns", int)

    events, links = _events(draft, home, shift, given("classes", list[list[str]]))
    marks, memory = _marks(draft, home, shift)
    if any(tracks[track].device is None for track in np.unique(events.track[events.work]).tolist()):
        raise _BadDescription
    numbers = given("steps", dict[str, int])
    markers = np.unique(events.name[events.of_kind(Kind.STEP)]).tolist()
    links.step_numbers = {name: numbers.get(draft.names[name], -1) for name in markers}
    if capture.launch_evidence == "id":
        # The links are given, so all that is left for correlations to tell is which work precedes the steps.
        first = given("first_step_ns", int | None)
        links.correlation[events.of_kind(Kind.RUNTIME)] = 1
        links.correlation[events.work] = 2
        if first is not None:
            links.correlation[events.work[events.end(events.work) <= first + (capture.origin_ns or 0)]] = 0

    arguments = export_fields.without_fields(draft.arguments, *export_fields.FIELDS)
    restored = Draft(arguments, events, marks, tracks, draft.scratch, memory, draft.faults, lost_bytes=draft.lost_bytes)
    header = given("fields", dict[str, str]).items()
    restored.header = Texts.of(f"{json.dumps(key)}: {text}" for key, text in header if parse_json(text) is not None)
    origin, capture.origin_ns, capture.rank_source = capture.origin_ns, None, None if capture.rank is None else "header"
    capture.format = FORMAT.name if capture.format != GENERIC_FORMAT else GENERIC_FORMAT
    trace = restored.finish(capture, given("devices", list[Device]), None if origin is None else 0)
    if capture.last_good_ns is not None and origin is not None and capture.origin_ns is not None:
        capture.last_good_ns += origin - capture.origin_ns
    return trace, links


def _restored_rows(table: _Plain, rows: Array, home: Array, shift: int) -> _Plain:
    whole = {name: column for name, column in vars(table).items() if name != "work" and len(column)}
    columns = {name: column[rows] for name, column in whole.items()} or dict(vars(table))
    columns["track"] = home[columns["track"]]
    columns["start"] = np.where(columns["start"] == UNKNOWN, UNKNOWN, columns["start"] + shift)
    return type(table)(**columns)


def _events(draft: JsonDraft, home: Integers, shift: int, classes: list[list[str]]) -> tuple[Events, Links]:
    field = partial(draft.arguments.integers, draft.events, scope=Scope.OUTER)
    rows = np.flatnonzero(home[draft.events.track] >= 0)
    rows = rows[np.argsort(field(rows, export_fields.ID), kind="stable")]  # the first order settles ties in nesting
    events, number = _restored_rows(draft.events, rows, home, shift), field(rows, export_fields.CLASS)
    if ((number < 0) | (number >= len(classes))).any():
        raise _BadDescription
    try:
        meanings = [(Kind[kind], Role[role], Family[family]) for kind, role, family in classes]
    except (KeyError, ValueError):
        raise _BadDescription from None
    events.kind, events.role, events.family = (each[number] for each in np.array(meanings, np.uint8).reshape(-1, 3).T)

    identifier, never = field(rows, export_fields.ID), np.zeros(len(rows), np.int64)

    def linked(key: str, sources: Ids, target: Mask) -> tuple[Ids, Ids]:
        wanted = field(rows[sources], key)
        found = latest_match(identifier, never, wanted, never[sources])
        kept = (wanted != UNKNOWN) & follow(target, found, False)
        return sources[kept], found[kept]

    on_host, every = events.kind < int(Kind.SYNC), np.arange(len(rows))
    kernels = events.of_kind(Kind.KERNEL)
    launch, operator, forward = export_fields.LINKS
    return events, Links(
        np.full(len(rows), UNKNOWN),
        operators=linked(operator, every, on_host),
        forward=linked(forward, every, on_host),
        launches=linked(launch, events.work, on_host),
        families=(kernels, events.family[kernels]),
    )


def _marks(draft: JsonDraft, home: Integers, shift: int) -> tuple[Marks, Memory]:
    marks, names, arguments = draft.marks, draft.names, draft.arguments
    own = home[marks.track] >= 0
    is_memory = marks.category == names.find(export_fields.MEMORY)
    rows = np.flatnonzero(own & is_memory)
    samples = _restored_rows(marks, rows, home, shift)
    keys = export_fields.MEMORY_FIELDS.items()
    columns = {name: arguments.integers(marks, rows, key, scope=Scope.OUTER) for name, key in keys}
    is_reservation = columns.pop("is_reservation") > 0
    columns |= {name: arguments.integers(marks, rows, name) for name in ("allocated", "reserved")}
    kept = np.flatnonzero(own & ~is_memory & (marks.category != names.find(export_fields.LAUNCH)))
    memory = Memory(samples.track, samples.start, is_reservation=is_reservation, **columns)
    return _restored_rows(marks, kept, home, shift), memory
