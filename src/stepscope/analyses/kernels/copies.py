"""Copies and memsets, and how fast they went."""

import numpy as np

from stepscope.analyses.merging import ranked, totalled
from stepscope.model.answer import Schema, Table
from stepscope.model.arrays import group_numbers, sum_by
from stepscope.model.kinds import Kind
from stepscope.model.subject import Subject

COPIES = Schema.of(
    "copies",
    "Copies and memsets by name, which tells direction and kind of memory.",
    name=("text", "The profiler's name for it."),
    calls=("count", "How many there were."),
    total_ns=("ns", "The sum of their durations."),
    size_bytes=("bytes", "The sum of the sizes that were recorded."),
    sized_ns=("ns", "The summed duration of those with a size."),
    gbps=("number", "Those bytes over that time, in 10^9 bytes a second."),
).shown_as("Copies and memsets", names_events=True, hidden=("sized_ns",))


def per_trace(subject: Subject) -> Table:
    trace, events = subject.trace, subject.trace.events
    rows = subject.chosen(events.work)
    rows = rows[events.kind[rows] != int(Kind.KERNEL)]
    group, examples = group_numbers(events.name[rows])
    size = trace.arguments.integers(events, rows, *trace.capture.argument_keys.get("bytes", ()))
    sized, duration = (size >= 0) & (events.duration[rows] >= 0), events.known_duration(rows)
    calls, has_size, total, moved, sized_time = (
        sum_by(group, values, len(examples)).tolist()
        for values in (np.ones(len(rows)), sized, duration, size * sized, duration * sized)
    )
    return COPIES.table(
        {"name": name, "calls": calls[index], "total_ns": total[index]}
        | ({"size_bytes": moved[index], "sized_ns": sized_time[index]} if has_size[index] else {})
        for index, name in enumerate(trace.names.take(events.name[rows[examples]]))
    )


def merge(table: Table) -> Table:
    rows = totalled(table, ["name"]).rows()
    for row in rows:
        row["gbps"] = row["size_bytes"] / row["sized_ns"] if row["sized_ns"] else None
    return COPIES.table(ranked(rows, "total_ns"))
