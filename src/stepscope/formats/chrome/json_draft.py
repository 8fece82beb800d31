"""A scanned Chrome trace as tables, which a producer's reader then gives meaning to."""

from typing import Any, TypeVar

import numpy as np

from stepscope.formats.chrome.pairs import merge_arguments, pair
from stepscope.formats.chrome.scan import Scan
from stepscope.formats.draft import EVENT_TYPES, MARK_TYPES, Draft
from stepscope.model.arguments import Arguments, Scope, header_fields, parse_json
from stepscope.model.arrays import UNKNOWN, Array, Ids, Mask, group_numbers, is_any
from stepscope.model.damage import Damage
from stepscope.model.kinds import Kind
from stepscope.model.texts import Texts
from stepscope.model.trace import Events, Marks, Track
from stepscope.sources.scratch import Scratch

_SHARED_COLUMNS = ("name", "category", "start", "shape", "first_cell")
_MOST_BYTES = 1 << 50
_Columns = TypeVar("_Columns", Events, Marks)


class JsonDraft(Draft):
    """A draft of a Chrome trace. Every slice starts with the kind `other`, on a host track per process and thread."""

    def __init__(self, scan: Scan, scratch: Scratch) -> None:
        columns, self.content = scan.columns, scan.content
        names = Texts(columns["names.offsets"], columns["names.bytes"])
        values = Texts(columns["values.offsets"], columns["values.bytes"])
        arguments = Arguments(
            columns["cells"], columns["shape.start"], columns["member.key"], columns["member.scope"], names, values
        )
        count = len(columns["slices.lane"])
        events = Events(
            track=columns["slices.lane"],
            **{name: columns[f"slices.{name}"] for name in (*_SHARED_COLUMNS, "duration", "offset")},
            kind=np.full(count, Kind.OTHER, np.uint8),
            role=np.zeros(count, np.uint8),
            family=np.zeros(count, np.uint8),
        )
        marks = Marks(
            phase=columns["marks.phase"],
            track=columns["marks.lane"],
            **{name: columns[f"marks.{name}"] for name in _SHARED_COLUMNS},
        )
        lanes = zip(columns["lane.process"].tolist(), columns["lane.thread"].tolist(), strict=True)
        tracks = [Track(_identifier(process, names), _identifier(thread, names)) for process, thread in lanes]
        super().__init__(arguments, events, marks, tracks, scratch, faults=scan.faults, header=Texts.of(scan.header))
        self.process_labels: dict[str, str] = {}
        self.mark_offset = columns["marks.offset"]
        self._lane_process = columns["lane.process"]
        self._fields = header_fields(self.header)
        self.is_cut = scan.is_cut or bool(self.field("stepscope_was_cut", bool))
        self.lost_bytes = scan.lost_bytes + min(max(self.field("stepscope_lost_bytes", int) or 0, 0), _MOST_BYTES)
        self._name_tracks()

    def field(self, key: str, expected: type) -> Any:
        """A top-level field, or None if it is absent or of another type."""
        value = parse_json(self._fields.get(key, "null"))
        return value if isinstance(value, expected) else None

    def marks_of(self, phases: str) -> Ids:
        return np.flatnonzero(is_any(self.marks.phase, *phases.encode()))

    def join_pairs(self) -> None:
        """Turns B/E pairs, and async b/e pairs, into slices."""
        marks = self.marks
        if len(rows := self.marks_of("BE")):
            self.join(rows, marks.phase[rows] == ord("B"), [marks.track[rows]])
        marks = self.marks
        if len(rows := self.marks_of("be")):
            opens = marks.phase[rows] == ord("b")
            keys = [self._lane_process[marks.track[rows]], marks.category[rows]]
            keys.append(self.arguments.cells_of(marks, rows, "id", "id2", scope=Scope.OUTER))
            if marks.name[rows].all():
                keys.append(marks.name[rows])
            self._move_to_async_tracks(rows)
            self.join(rows, opens, keys)

    def join(self, rows: Ids, opens: Mask, keys: list[Ids], *, first_in_first_out: bool = False) -> None:
        """Pairs marks that have equal keys. An end with no begin stays a mark."""
        marks = self.marks
        partner = pair(marks.start[rows], opens, keys, first_in_first_out=first_in_first_out)
        begins, ends = rows[opens], np.where(partner[opens] < 0, -1, rows[partner[opens]])
        self.arguments, shape, first_cell = merge_arguments(self.arguments, marks, begins, ends)
        known = (ends >= 0) & (marks.start[begins] != UNKNOWN)
        duration = np.where(known, marks.start[ends] - marks.start[begins], self.UNPAIRED_DURATION)
        added = {name: getattr(marks, name)[begins] for name in ("track", "name", "category", "start")}
        added |= {"duration": duration, "shape": shape, "first_cell": first_cell, "offset": self.mark_offset[begins]}
        self.append_events([{**added, "kind": Kind.OTHER}])
        self.add_faults(Damage.UNPAIRED, self.mark_offset[rows[partner < 0]])
        kept = np.ones(len(marks.phase), bool)
        kept[rows[opens | (partner >= 0)]] = False
        self.marks, self.mark_offset = select(marks, kept), self.mark_offset[kept]

    def turn_into_instants(self, name: str) -> None:
        """Turns the slices of this name into marks, for a writer that gives its instants a duration."""
        if not (chosen := self.events.name == self.names.find(name)).any():
            return
        moved = select(self.events, chosen)
        self.events = select(self.events, ~chosen)
        self.mark_offset = np.concatenate([self.mark_offset, moved.offset])
        added = vars(moved) | {"phase": np.full(len(moved), ord("i"), np.uint8)}
        self.marks = Marks(**{key: np.append(column, added[key]) for key, column in vars(self.marks).items()})

    def _move_to_async_tracks(self, rows: Array) -> None:
        marks = self.marks
        group, examples = group_numbers(self._lane_process[marks.track[rows]], marks.category[rows])
        first_new = len(self.tracks)
        for row in rows[examples]:
            home = self.tracks[marks.track[row]]
            name = f"async {self.names[marks.category[row]]}".strip()
            self.tracks.append(Track(home.process, name, name, home.process_name, nests=False))
        marks.track = marks.track.copy()
        marks.track[rows] = first_new + group

    def _name_tracks(self) -> None:
        rows = self.marks_of("M")

        def latest(name: str, key: str) -> dict[int, str]:
            named = rows[self.marks.name[rows] == self.names.find(name)]
            cells = self.arguments.cells_of(self.marks, named, key)
            by_track = np.full(len(self.tracks), UNKNOWN)
            by_track[self.marks.track[named[cells != UNKNOWN]]] = cells[cells != UNKNOWN]
            having = np.flatnonzero(by_track != UNKNOWN)
            return {track: str(self.arguments.value(by_track[track])).strip() for track in having.tolist()}

        processes = {self.tracks[track].process: name for track, name in latest("process_name", "name").items()}
        for track, label in latest("process_labels", "labels").items():
            self.process_labels[self.tracks[track].process] = label
        for track, name in latest("thread_name", "name").items():
            self.tracks[track].name = name
        for each in self.tracks:
            each.process_name = processes.get(each.process)


def _identifier(cell: int, names: Texts) -> str:
    return names[cell >> 1] if cell & 1 else str(cell >> 1)


def select(table: _Columns, chosen: Mask | Ids) -> _Columns:
    types = EVENT_TYPES if isinstance(table, Events) else MARK_TYPES
    return type(table)(**{name: getattr(table, name)[chosen] for name in types})
