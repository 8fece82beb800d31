"""A trace's columns as the documented Arrow tables that SQL sees."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from stepscope.analyses.inventory import DAMAGE, TRACES, damage_table, trace_table
from stepscope.model.answer import TRACE_ID, Schema, Table
from stepscope.model.answer_arrow import to_arrow
from stepscope.model.arguments import Scope, header_fields
from stepscope.model.arrays import UNKNOWN, Array, Codes, Ids, Integers, Mask, follow, is_any, listed
from stepscope.model.arrow import from_numbers, from_texts
from stepscope.model.inputs import INPUTS, TIMELINE
from stepscope.model.kinds import Family, Kind, Labelled, Role
from stepscope.model.subject import Subject
from stepscope.model.texts import Texts
from stepscope.model.trace import Events, Marks, Trace
from stepscope.sources.cache_paths import cache_folder
from stepscope.sources.scratch import Scratch, Spool
from stepscope.sql.derived import DERIVED, Columns

_OBJECTS_AT_ONCE = 1 << 15

EVENTS = Schema.of(
    "events",
    "Everything with a duration.",
    trace_id=TRACE_ID,
    id=("id", "The event's number, unique within its trace."),
    track_id=("id", "Its thread or stream, in `tracks`."),
    kind=("text", "One of " + ", ".join(f"`{kind.label}`" for kind in Kind) + "."),
    name=("text", "Its name."),
    category=("text", "The producer's own category."),
    start_ns=("ns", "Its start, from the trace's origin; unknown if the recorded one is impossible."),
    duration_ns=("ns", "Its length; unknown if it has no valid end."),
    self_ns=("ns", "Its length outside its children."),
    parent_id=("id", "The innermost event around it on its track. Python frames nest only among themselves."),
    depth=("count", "How many ancestors it has."),
    frame_id=("id", "The innermost Python frame around it."),
    launch_id=("id", "For device work, the host event that launched it."),
    op_id=("id", "For device work and runtime calls, the innermost operator responsible."),
    forward_id=("id", "For a backward operator, the forward operator that it differentiates."),
    device_id=("id", "Its track's device; unknown on the host."),
    step=("id", "The step that it started in or, for device work, that launched it."),
    family=("text", "For a kernel, one of " + ", ".join(f"`{family.label}`" for family in Family if family) + "."),
    role=("text", "For some host events, one of " + ", ".join(f"`{role.label}`" for role in Role if role) + "."),
    args=("json", "Its arguments, whole."),
    fields=("json", "Its other fields that have no column here."),
)
STEPS = Schema.of(
    "steps",
    "Steps. Each runs from the end of the one before to the end of its marker or of its device work, if that is later.",
    trace_id=TRACE_ID,
    step=("id", "The marker's number, or else an ordinal from 0."),
    name=("text", "The marker's name, or how the step was found."),
    start_ns=("ns", "Its start, from the trace's origin."),
    duration_ns=("ns", "Its length."),
    host_duration_ns=("ns", "The marker's own length, which is often far shorter."),
    inferred=("flag", "True if the trace has no markers."),
    partial=("flag", "True if it was recorded only in part."),
)
TRACKS = Schema.of(
    "tracks",
    "Threads, streams and other rows of a timeline.",
    trace_id=TRACE_ID,
    track_id=("id", "The track's number, unique within its trace."),
    process=("text", "The producer's process id."),
    thread=("text", "The producer's thread id."),
    name=("text", "The thread's or stream's name."),
    process_name=("text", "The process's name."),
    device_id=("id", "The device that it belongs to; unknown on the host."),
    engine=("text", "Its family of engines, such as `MME` or `TPC`, on a device that has several."),
)
DEVICES = Schema.of(
    "devices",
    "The devices that were used.",
    trace_id=TRACE_ID,
    device_id=("id", "The device's number in its process."),
    name=("text", "Its model."),
    memory_bytes=("bytes", "Its total memory."),
    properties=("json", "Whatever else the trace says about it."),
)
_MARK: dict[str, Any] = {
    "trace_id": TRACE_ID,
    "track_id": ("id", "Its track."),
    "phase": ("text", "The Chrome trace format's letter for it."),
    "name": ("text", "Its name."),
    "category": ("text", "The producer's own category."),
    "time_ns": ("ns", "Its time, from the trace's origin."),
    "args": ("json", "Its arguments, whole."),
    "fields": ("json", "Its other fields that have no column here."),
}
FLOWS = Schema.of(
    "flows",
    "The points of arrows: starts (`s`), steps (`t`) and finishes (`f`).",
    **_MARK,
    flow_id=("text", "Shared by the points of one arrow, within a category."),
)
COUNTERS = Schema.of(
    "counters",
    "Counter samples, one row per series.",
    **{key: _MARK[key] for key in ("trace_id", "track_id", "name", "time_ns")},
    series=("text", "The series within the counter."),
    value=("number", "The sample; unknown if it is not a number."),
)
INSTANTS = Schema.of("instants", "Instants, and events of any phase that has no other table.", **_MARK)
MEMORY = Schema.of(
    "memory",
    "Allocations and frees.",
    **{key: _MARK[key] for key in ("trace_id", "track_id", "time_ns")},
    device_id=("id", "The device whose memory it is; unknown for the host's."),
    address=("id", "The block's address."),
    size_bytes=("bytes", "Its size; negative for a free."),
    allocated_bytes=("bytes", "The allocator's total in use afterwards."),
    reserved_bytes=("bytes", "The total that the allocator holds afterwards."),
    is_reservation=("flag", "True where the allocator took the block from the system, or gave it back."),
    event_id=("id", "The innermost host event around it."),
)
METADATA = Schema.of(
    "metadata",
    "The file's own top-level fields.",
    trace_id=TRACE_ID,
    key=("text", "The field's name."),
    value=("json", "Its value, as written."),
)


def _assemble(schema: Schema, subject: Subject, columns: Columns) -> pa.Table:
    count = len(next(iter(columns.values())))
    columns["trace_id"] = from_numbers(np.full(count, subject.trace_id, np.int32))
    return pa.table({column.name: columns[column.name] for column in schema.columns if column.name in columns})


def _ids(column: Integers) -> pa.Array:
    return from_numbers(column, column < 0)


def _times(column: Integers) -> pa.Array:
    return from_numbers(column, column == UNKNOWN)


def _lookup(column: Array, texts: Texts, unknown: Mask | None = None) -> pa.Array:
    return pa.DictionaryArray.from_arrays(from_numbers(column.astype(np.int32, copy=False), unknown), from_texts(texts))


def _labels(column: Codes, labels: type[Labelled]) -> pa.Array:
    unknown = None if labels(0).label else column == 0
    return _lookup(column, Texts.of(label.label or "" for label in labels), unknown)


def _objects(trace: Trace, table: Events | Marks, rows: Ids | slice, scope: Scope) -> pa.Array:
    """Each row's arguments as JSON."""

    def objects_in(piece: slice) -> Texts:
        return trace.arguments.as_json(table, piece if isinstance(rows, slice) else rows[piece], scope)

    return from_texts(_joined_texts(len(table.shape if isinstance(rows, slice) else rows), objects_in))


def _joined_texts(count: int, texts_in: Callable[[slice], Texts]) -> Texts:
    """A text for each row. Together they can be as large as the trace, so many go to a mapped file."""
    scratch = Scratch(cache_folder())
    spool, offsets, held = Spool(scratch), np.zeros(count + 1, np.int64), bytearray()
    for first in range(0, count, _OBJECTS_AT_ONCE):
        texts = texts_in(slice(first, first + _OBJECTS_AT_ONCE))
        offsets[first + 1 : first + 1 + len(texts)] = offsets[first] + texts.offsets[1:]
        held += texts.data.data
        if len(held) > scratch.spill_bytes // 16:
            spool.spill(memoryview(held))
            held = bytearray()
    return Texts(offsets, spool.finish(memoryview(held)))


def _recorded_columns(trace: Trace, table: Events | Marks, rows: Ids | slice, with_arguments: bool) -> Columns:
    """The columns that events and marks have in common."""
    columns = {
        "track_id": from_numbers(table.track[rows]),
        "name": _lookup(table.name[rows], trace.names),
        "category": _lookup(table.category[rows], trace.names, table.category[rows] == 0),
    }
    if with_arguments:
        columns["args"] = _objects(trace, table, rows, Scope.ARGUMENT)
        columns["fields"] = _objects(trace, table, rows, Scope.OUTER)
    return columns


def _events(subject: Subject, with_arguments: bool) -> pa.Table:
    trace, events = subject.trace, subject.trace.events
    ids = np.arange(len(events), dtype=np.int32)
    rows = slice(None) if subject.step_ranges is None else subject.chosen(ids)
    columns = _recorded_columns(trace, events, rows, with_arguments) | {
        "id": from_numbers(ids[rows]),
        "kind": _labels(events.kind[rows], Kind),
        "start_ns": _times(events.start[rows]),
        "duration_ns": _ids(events.duration[rows]),
        "self_ns": _ids(events.self_time[rows]),
        "parent_id": _ids(events.parent[rows]),
        "depth": from_numbers(events.depth[rows]),
        "frame_id": _ids(events.frame[rows]),
        "launch_id": _ids(events.launch[rows]),
        "op_id": _ids(events.operator[rows]),
        "forward_id": _ids(events.forward[rows]),
        "device_id": _ids(trace.track_device[events.track[rows]]),
        "step": _ids(follow(trace.steps.number, events.step[rows])),
        "family": _labels(events.family[rows], Family),
        "role": _labels(events.role[rows], Role),
    }
    return _assemble(EVENTS, subject, columns)


def _marks(schema: Schema, subject: Subject, rows: Ids, with_arguments: bool, **more: pa.Array) -> pa.Table:
    marks = subject.trace.marks
    own = {"phase": _lookup(marks.phase[rows], Texts.of(map(chr, range(256)))), "time_ns": _times(marks.start[rows])}
    return _assemble(schema, subject, _recorded_columns(subject.trace, marks, rows, with_arguments) | own | more)


def _cell_texts(subject: Subject, cells: Integers) -> pa.Array:
    """Cells as text, strings without their quotes."""
    import pyarrow.compute as compute

    def texts_in(piece: slice) -> Texts:
        values, is_text = cells[piece] >> 1, (cells[piece] & 1) == 1
        texts = from_texts(subject.trace.arguments.values).take(from_numbers(values, ~is_text))
        numbers = from_numbers(values, is_text | (cells[piece] == UNKNOWN)).cast(pa.large_string())
        _, bounds, data = compute.coalesce(numbers, compute.utf8_trim(texts, '"')).buffers()
        offsets = np.frombuffer(bounds, np.int64, len(values) + 1)
        return Texts(offsets, np.frombuffer(data or b"", np.uint8, offsets[-1]))

    return from_texts(_joined_texts(len(cells), texts_in), cells == UNKNOWN)


def _flows(subject: Subject, with_arguments: bool) -> pa.Table:
    trace = subject.trace
    rows = np.flatnonzero(is_any(trace.marks.phase, *b"stf"))
    flow_id = _cell_texts(subject, trace.arguments.cells_of(trace.marks, rows, "id", "id2", scope=Scope.OUTER))
    return _marks(FLOWS, subject, rows, with_arguments, flow_id=flow_id)


def _instants(subject: Subject, with_arguments: bool) -> pa.Table:
    return _marks(INSTANTS, subject, np.flatnonzero(subject.trace.marks.is_instant()), with_arguments)


def _counters(subject: Subject, _: bool) -> pa.Table:
    trace = subject.trace
    rows, keys, cells = trace.arguments.members(trace.marks, np.flatnonzero(trace.marks.phase == ord("C")))
    value = trace.arguments.as_floats(cells)
    more = {"series": _lookup(keys, trace.names), "value": from_numbers(value, ~np.isfinite(value))}
    return _marks(COUNTERS, subject, rows, with_arguments=False, **more)


def _memory(subject: Subject, _: bool) -> pa.Table:
    memory = subject.trace.memory
    wide = {
        "time_ns": memory.start,
        "address": memory.address,
        "size_bytes": memory.size,
        "allocated_bytes": memory.allocated,
        "reserved_bytes": memory.reserved,
    }
    columns = {name: _times(column.astype(np.int64)) for name, column in wide.items()}
    columns |= {"track_id": from_numbers(memory.track), "device_id": _ids(memory.device.astype(np.int64))}
    columns |= {"is_reservation": from_numbers(memory.is_reservation.astype(bool)), "event_id": _ids(memory.owner)}
    return _assemble(MEMORY, subject, columns)


def _steps(subject: Subject) -> Table:
    trace, steps, rows = subject.trace, subject.trace.steps, np.flatnonzero(subject.chosen_steps)
    found_by = "whole trace" if steps.method == "window" else f"inferred from {steps.anchor}"
    columns: dict[str, Sequence[Any]] = {
        "trace_id": [subject.trace_id] * len(rows),
        "step": steps.number[rows].tolist(),
        "name": [trace.names[trace.events.name[each]] if each >= 0 else found_by for each in steps.marker[rows]],
        "start_ns": steps.start[rows].tolist(),
        "duration_ns": (steps.end - steps.start)[rows].tolist(),
        "host_duration_ns": listed((steps.host_end - steps.host_start)[rows], steps.host_end[rows] != UNKNOWN),
        "inferred": [steps.method != "markers"] * len(rows),
        "partial": (steps.partial[rows] != 0).tolist(),
    }
    return STEPS.filled(columns)


def _tracks(subject: Subject) -> Table:
    return TRACKS.table(
        vars(track) | {"trace_id": subject.trace_id, "track_id": number, "device_id": track.device}
        for number, track in enumerate(subject.trace.tracks)
    )


def _devices(subject: Subject) -> Table:
    return DEVICES.table(
        vars(device)
        | {"trace_id": subject.trace_id, "device_id": device.id, "properties": json.dumps(device.properties)}
        for device in subject.trace.devices
    )


def _metadata(subject: Subject) -> Table:
    fields = header_fields(subject.trace.header)
    return METADATA.table({"trace_id": subject.trace_id, "key": key, "value": value} for key, value in fields.items())


def _small(build: Callable[[Subject], Table]) -> Callable[[Subject, bool], pa.Table]:
    return lambda subject, _: to_arrow(build(subject))


# Each builder is told whether the query may read `args` or `fields`, which cost more than all other columns.
_RECORDED: dict[Schema, Callable[[Subject, bool], pa.Table]] = {
    TRACES: _small(trace_table),
    EVENTS: _events,
    STEPS: _small(_steps),
    DAMAGE: _small(damage_table),
    TRACKS: _small(_tracks),
    DEVICES: _small(_devices),
    FLOWS: _flows,
    COUNTERS: _counters,
    INSTANTS: _instants,
    MEMORY: _memory,
    METADATA: _small(_metadata),
}
TABLES = (*_RECORDED, *DERIVED)  # of timelines
_OF_RECORDS = [schema for kind in INPUTS.values() for schema in kind.schemas]
ALL_TABLES = (*TABLES, *_OF_RECORDS)
_OF_ANY_INPUT = (TRACES, DAMAGE, DEVICES, METADATA)


def holding(schema: Schema, subjects: Sequence[Subject]) -> list[Subject]:
    """Those whose kind of input has this table."""
    if schema in _OF_RECORDS:
        return [each for each in subjects if schema.name in each.trace.records.tables]
    return [each for each in subjects if schema in _OF_ANY_INPUT or each.trace.input == TIMELINE.name]


def _records(schema: Schema, subject: Subject) -> pa.Table:
    given, columns = subject.trace.records[schema.name], Columns()
    count = len(next(iter(given.values())))
    for column, field in zip(schema.columns, to_arrow(schema.table([])).schema, strict=True):
        if (values := given.get(column.name)) is None:
            columns[column.name] = pa.nulls(count, field.type)
        elif column.unit in ("text", "json"):
            columns[column.name] = _lookup(values, subject.trace.names, values == 0)
        elif column.unit in ("share", "number"):
            columns[column.name] = from_numbers(values.astype(np.float64, copy=False), np.isnan(values))
        elif column.unit == "flag":
            columns[column.name] = from_numbers(values.astype(bool))
        else:
            columns[column.name] = _times(values.astype(np.int64, copy=False))
    table = _assemble(schema, subject, columns)
    if subject.step_ranges is None or "step" not in given:
        return table
    return table.take(from_numbers(np.flatnonzero(subject.has_chosen(given["step"]))))


def parts_of(schema: Schema, subjects: Sequence[Subject], with_arguments: bool) -> Iterator[pa.Table]:
    """A table's rows for each trace in turn."""
    if schema in _OF_RECORDS:
        return map(partial(_records, schema), subjects)
    if schema in _RECORDED:
        return (_RECORDED[schema](subject, with_arguments) for subject in subjects)
    return map(partial(_assemble, schema), subjects, DERIVED[schema](subjects))
