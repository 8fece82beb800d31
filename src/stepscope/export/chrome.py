"""Traces as one Chrome trace JSON. `formats/exported/` reads it back."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from stepscope.export import arrows
from stepscope.export.lanes import Slices, spread
from stepscope.export.text import batches, concatenated, digits, microseconds, pick, quoted, write_lines
from stepscope.export.threads import Threads
from stepscope.export.trace_part import TracePart, distinct_labels
from stepscope.model import export_fields
from stepscope.model.arguments import Scope, header_fields
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Mask, Times, follow, is_any, present
from stepscope.model.arrow import from_texts
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.message import say
from stepscope.model.texts import Texts
from stepscope.model.trace import Events, Marks
from stepscope.model.units import counted
from stepscope.sources.compression import Write

_OWN_METADATA = ("process_name", "process_sort_index", "thread_name", "thread_sort_index")
_LINE_BYTES = 200  # roughly, without the name and the arguments
_APART_NS = 3600 * 10**9


def write(parts: list[TracePart], output: Write) -> tuple[int, list[str]]:
    """Returns the number of slices, and notes."""
    parts = sorted(parts, key=lambda part: (part.subject.identity.rank is None, part.subject.identity.rank))
    labels = distinct_labels(parts)
    shifts, notes = _one_clock(parts, labels)
    rank = parts[0].subject.identity.rank if len(parts) == 1 else None
    output(f'{{"{export_fields.MARK}":{json.dumps({"version": export_fields.VERSION, "rank": rank})},\n'.encode())
    # Every later line starts with its comma.
    output(b'"displayTimeUnit":"ns",\n"traceEvents":[\n{"ph":"M","name":"stepscope","pid":1,"tid":1,"ts":0,"args":{}}')
    counts, ids, descriptions = _Counts(), count(1), []
    for part, label, shift in zip(parts, labels, shifts, strict=True):
        writer = _TraceWriter(part, label if len(parts) > 1 else None, shift, ids, counts, output)
        writer.write()
        descriptions.append(writer.description())
    output(f'\n],\n"{export_fields.TRACES}":[\n{",".join(descriptions)}\n]}}\n'.encode(errors="replace"))
    if counts.moved:
        notes.append(
            say("Moved to extra lanes, so that every lane nests: {slices}.", slices=counted(counts.moved, "slice"))
        )
    if counts.untimed:
        notes.append(
            say(
                "Left out for an unknown start or end: {events}. Parquet keeps them.",
                events=counted(counts.untimed, "event"),
            )
        )
    return counts.slices, notes


@dataclass
class _Counts:
    slices: int = 0
    moved: int = 0
    untimed: int = 0
    arrows: int = 0


def _one_clock(parts: list[TracePart], labels: list[str]) -> tuple[list[int], list[str]]:
    """The offset to add to each trace's times. Viewers drop negative times, and round large ones."""
    traces = [part.subject.trace for part in parts]
    origins = [trace.capture.origin_ns for trace in traces]
    firsts = []
    for trace in traces:
        starts = (trace.events.start, trace.marks.start[trace.marks.phase != ord("M")], trace.memory.start)
        known = (start[start != UNKNOWN] for start in starts)
        firsts.append(min((int(start.min()) for start in known if len(start)), default=0))
    notes: list[str] = []
    if all(origin is None for origin in origins):
        shifts = [-min(firsts)] * len(parts)
        if len(parts) > 1:
            notes.append(
                say(
                    "No trace says when it began by the wall clock. Their own times are kept, which line up only "
                    "if one machine recorded them."
                )
            )
    else:
        zero = min(origin + first for origin, first in zip(origins, firsts, strict=True) if origin is not None)
        shifts = [-first if origin is None else origin - zero for origin, first in zip(origins, firsts, strict=True)]
        if unknown := [label for label, origin in zip(labels, origins, strict=True) if origin is None]:
            notes.append(
                say(
                    "Not lined up, but drawn from time 0, for want of a wall clock: {traces}.",
                    traces=", ".join(unknown),
                )
            )
        elif len(parts) > 1:
            notes.append(say("The traces are lined up by their wall clocks. Any skew between machines remains."))
    if max(first + shift for first, shift in zip(firsts, shifts, strict=True)) > _APART_NS:
        notes.append(say("The traces begin over an hour apart, so they may not be of one job or one clock."))
    return shifts, notes


class _TraceWriter:
    """Writes one trace's events."""

    def __init__(
        self, part: TracePart, label: str | None, shift: int, ids: Iterator[int], counts: _Counts, output: Write
    ) -> None:
        self._part, self._shift, self._counts, self._output = part, shift, counts, output
        self._trace = trace = part.subject.trace
        events, marks, memory = trace.events, trace.marks, trace.memory

        rows = events.timed(np.flatnonzero(part.events))
        slices = Slices(events.track, events.start, events.duration, events.kind)[rows]
        lane, order = spread(slices, trace.track_device[slices.track] >= 0)
        self._slices = rows[order]
        self._lane = np.full(len(events), -1, np.int32)
        self._lane[rows] = lane
        self._flows = arrows.recorded_flows(part, self._lane >= 0)

        is_metadata = marks.phase == ord("M")
        held = part.holds(marks.track, marks.start) & ~is_any(marks.phase, *arrows.FLOW_PHASES) & ~is_metadata
        # An end that lost its begin would close some other slice.
        untimed = held & ((marks.start == UNKNOWN) | is_any(marks.phase, *b"BEbe"))
        self._memory = np.flatnonzero(part.holds(memory.track, memory.start) & (memory.start != UNKNOWN))
        held &= ~untimed
        flow_track = marks.track[self._flows.rows]
        homes = np.concatenate([marks.track[held], memory.track[self._memory], flow_track[self._flows.owner < 0]])
        homes = present(homes, len(trace.tracks))
        other_metadata = is_metadata & ~is_any(marks.name, *map(trace.names.find, (*_OWN_METADATA, "stepscope")))
        self._marks = np.flatnonzero(held | (other_metadata & np.isin(marks.track, np.union1d(homes, slices.track))))
        homes = np.union1d(homes, marks.track[self._marks])
        self._threads = Threads(
            trace, np.concatenate([slices.track, homes]), np.concatenate([lane, np.zeros_like(homes)]), ids, label
        )
        places = zip(self._threads.pid, self._threads.tid, strict=True)
        self._places = from_texts(Texts.of(f',"pid":{pid},"tid":{tid},"ts":' for pid, tid in places))
        self._names = quoted(trace.names, events.name, events.category, marks.name, marks.category)
        self._classes, self._class = np.unique(_class_of(events, self._slices), return_inverse=True)
        counts.slices += len(rows)
        counts.moved += int(np.count_nonzero(lane))
        counts.untimed += int(np.count_nonzero(part.events)) - len(rows) + int(np.count_nonzero(untimed))

    def write(self) -> None:
        self._output("".join(f",\n{json.dumps(each)}" for each in self._threads.metadata).encode())
        # Viewers keep the file's order at equal times: parents must precede children, and slices their arrows.
        self._write_slices()
        self._write_marks(self._marks, np.zeros(len(self._marks), np.int32), None)
        self._write_memory()
        self._write_launches()
        flows = self._flows
        self._write_marks(flows.rows, follow(self._lane, flows.owner, 0), self._counts.arrows + 1 + flows.arrow)
        self._counts.arrows += int(flows.arrow.max(initial=-1)) + 1

    def description(self) -> str:
        """What the Chrome format has no place for, as JSON."""
        trace, steps = self._trace, self._trace.steps
        tids: dict[int, list[int]] = {}
        for track, tid in zip(self._threads.track, self._threads.tid, strict=True):
            tids.setdefault(track, []).append(tid)
        marked = np.flatnonzero(steps.marker >= 0)
        markers = trace.names.take(trace.events.name[steps.marker[marked]])
        chosen = np.flatnonzero(self._part.subject.chosen_steps)
        described = {
            "shift_ns": self._shift,
            "first_step_ns": int(steps.start[chosen[0]]) if len(chosen) else None,
            "capture": asdict(replace(trace.capture, rank=self._part.subject.identity.rank, advice={})),
            "devices": [asdict(device) for device in trace.devices],
            "tracks": [asdict(trace.tracks[track]) | {"tids": each} for track, each in tids.items()],
            "classes": [
                [Kind(code >> 16).name, Role(code >> 8 & 255).name, Family(code & 255).name]
                for code in self._classes.tolist()
            ],
            "steps": dict(zip(markers, steps.number[marked].tolist(), strict=True)),
            "fields": header_fields(trace.header),
        }
        return json.dumps(_finite(described))

    def _write_slices(self) -> None:
        events = self._trace.events
        for batch in batches(self._sizes(events, self._slices)):
            rows = self._slices[batch]
            links = (events.launch[rows], events.operator[rows], events.forward[rows])
            named_links = zip(export_fields.LINKS, links, strict=True)
            write_lines(
                self._output,
                ',\n{"ph":"X"',
                *self._head(events, rows, self._lane[rows]),
                ',"dur":',
                microseconds(events.duration[rows]),
                f',"{export_fields.ID}":',
                digits(rows),
                f',"{export_fields.CLASS}":',
                digits(self._class[batch]),
                *(_field(key, linked, follow(self._lane, linked) < 0) for key, linked in named_links),
                *self._tail(events, rows, "dur", *export_fields.FIELDS),
            )

    def _write_marks(self, every: Ids, lane: Ids, arrow: Integers | None) -> None:
        marks = self._trace.marks
        phases = from_texts(Texts.of(json.dumps(chr(code) if code else "?") for code in range(256)))
        for batch in batches(self._sizes(marks, every)):
            rows = every[batch]
            write_lines(
                self._output,
                ',\n{"ph":',
                pick(phases, marks.phase[rows]),
                *self._head(marks, rows, lane[batch]),
                *(() if arrow is None else (',"id":', digits(arrow[batch]))),
                *self._tail(marks, rows, *(() if arrow is None else ("id", "id2"))),
            )

    def _write_launches(self) -> None:
        events = self._trace.events
        every = arrows.launched(self._part, self._lane >= 0)
        for batch in batches(np.full(len(every), _LINE_BYTES)):
            work = every[batch]
            identifier = digits(self._counts.arrows + 1 + np.arange(batch.start, batch.stop))
            pieces: list[str | pa.Array] = []
            for phase, rows in (('"s"', events.launch[work]), ('"f","bp":"e"', work)):
                pieces += [f',\n{{"ph":{phase},"cat":"{export_fields.LAUNCH}","name":"launch","id":', identifier]
                pieces += [*self._place(events.track[rows], self._lane[rows], events.start[rows]), "}"]
            write_lines(self._output, *pieces)
        self._counts.arrows += len(every)

    def _write_memory(self) -> None:
        """Writes memory totals as counters, which viewers draw as curves."""
        memory = self._trace.memory
        for batch in batches(np.full(len(self._memory), _LINE_BYTES)):
            rows = self._memory[batch]
            devices, device = np.unique(memory.device[rows], return_inverse=True)
            names = (f"device {each} memory" if each >= 0 else "host memory" for each in devices.tolist())
            totals = {key: getattr(memory, key)[rows] for key in ("allocated", "reserved")}
            own = {key: getattr(memory, name)[rows] for name, key in export_fields.MEMORY_FIELDS.items()}
            write_lines(
                self._output,
                f',\n{{"ph":"C","cat":"{export_fields.MEMORY}","name":"',
                pick(from_texts(Texts.of(names)), device),
                '"',
                *self._place(memory.track[rows], 0, memory.start[rows]),
                _known_fields(own),
                ',"args":{',
                compute.ascii_ltrim(_known_fields(totals), ","),
                "}}",
            )

    def _sizes(self, table: Events | Marks, rows: Ids) -> Integers:
        lengths = np.diff(self._trace.names.offsets)[table.name[rows]]
        sizes: Integers = _LINE_BYTES + lengths + 40 * np.diff(self._trace.arguments.shape_start)[table.shape[rows]]
        return sizes

    def _head(self, table: Events | Marks, rows: Ids, lane: Ids) -> list[str | pa.Array]:
        names = [',"cat":', pick(self._names, table.category[rows]), ',"name":', pick(self._names, table.name[rows])]
        return [*names, *self._place(table.track[rows], lane, table.start[rows])]

    def _place(self, track: Ids, lane: Ids | int, start: Times) -> list[pa.Array]:
        time = np.maximum(start, -self._shift) + self._shift  # only metadata can be earlier, or without a time
        return [pick(self._places, self._threads.place(track, lane)), microseconds(time)]

    def _tail(self, table: Events | Marks, rows: Ids, *replaced: str) -> list[str | pa.Array]:
        """The fields that stepscope has no column for, and the arguments."""
        arguments = export_fields.without_fields(self._trace.arguments, "args", *replaced)
        fields = arguments.as_json(table, rows, Scope.OUTER)
        inner = compute.binary_slice(from_texts(fields, np.diff(fields.offsets) <= 2).view(pa.large_binary()), 1, -1)
        return [
            concatenated(",", inner.view(pa.large_string())),
            ',"args":',
            from_texts(arguments.as_json(table, rows)),
            "}",
        ]


def _field(key: str, values: Integers, absent: Mask) -> pa.Array:
    return concatenated(f',"{key}":', digits(values, absent))


def _known_fields(columns: dict[str, Integers]) -> pa.Array:
    wide = {key: values.astype(np.int64) for key, values in columns.items()}
    return concatenated(*(_field(key, values, values == UNKNOWN) for key, values in wide.items()), skip_nulls=True)


def _class_of(events: Events, rows: Ids) -> Integers:
    code: Integers = events.kind[rows].astype(np.int32) << 16 | events.role[rows].astype(np.int32) << 8
    return code | events.family[rows]


def _finite(value: Any) -> Any:
    """A trace's `1e999` is read as infinity, which JSON cannot spell."""
    return json.loads(json.dumps(value, default=int), parse_constant=lambda _: None)
