"""What was recorded: the `traces` and `damage` tables, which answers and SQL share."""

import numpy as np

from stepscope.model.answer import TRACE_ID, Schema, Table
from stepscope.model.arrays import UNKNOWN, pieces
from stepscope.model.kinds import Role
from stepscope.model.subject import Subject

TRACES = Schema.of(
    "traces",
    "One row per process recorded.",
    trace_id=("id", "A number for the trace within this load."),
    path=("text", "The file."),
    format=("text", "The reader that recognised it."),
    run=("text", "The directory that holds it, or the display name given to that."),
    worker=("text", "The process that recorded it."),
    span=("id", "Which of that worker's recordings it is, from 0."),
    rank=("id", "The worker's rank in its job."),
    worker_source=("text", "Where the worker's name came from."),
    span_source=("text", "Where the span came from."),
    rank_source=("text", "Where the rank came from: `header`, `collectives`, `events`, `file name` or `folder name`."),
    world_size=("count", "The number of ranks in the job."),
    host=("text", "The machine's name."),
    origin_ns=("id", "The wall clock at time 0, in nanoseconds since 1970."),
    duration_ns=("ns", "From the start of the first event to the end of the last."),
    events=("count", "The number of events with a duration."),
)
DAMAGE = Schema.of(
    "damage",
    "Every repair or loss, counted by kind.",
    trace_id=TRACE_ID,
    kind=("text", "The kind of damage."),
    severity=("text", "`repaired` if nothing was lost, `lost` if something was, `suspect` if a value is doubtful."),
    count=("count", "How many strings, values, events or stretches of text it affects."),
    first_offset=("count", "The first one's byte offset in the decompressed text."),
    remedy=("text", "What was done about it."),
).shown_as(coloured=False)


def trace_table(subject: Subject) -> Table:
    events, capture = subject.trace.events, subject.trace.capture
    counts = (events.start != UNKNOWN) & (events.role != int(Role.PROFILER))
    length = None
    if counts.any():
        last = max(
            np.max(events.start[piece] + events.duration[piece].clip(0), where=counts[piece], initial=UNKNOWN)
            for piece in pieces(len(events))
        )
        length = int(last - np.min(events.start, where=counts, initial=last))
    return TRACES.table([vars(capture) | vars(subject.identity)], duration_ns=length, events=len(events))


def damage_table(subject: Subject) -> Table:
    rows = (
        {"kind": kind.label, "severity": kind.severity, "count": count, "first_offset": offset, "remedy": kind.remedy}
        for kind, count, offset in subject.trace.faults.tally()
    )
    return DAMAGE.table(rows, trace_id=subject.trace_id)
