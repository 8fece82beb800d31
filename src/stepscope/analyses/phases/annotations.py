"""The ranges that a program named itself, for `phases`."""

import numpy as np

from stepscope.analyses.merging import largest_first, means, totalled
from stepscope.derive.nesting import subtree_sums
from stepscope.derive.threads import driving_tracks
from stepscope.model.answer import Schema, Table
from stepscope.model.arrays import Ids, Times, is_any, max_by, present, sum_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace

ANNOTATIONS = Schema.of(
    "annotations",
    "The program's own annotations by name, longest first. One inside another counts in both.",
    name=("text", "The annotation's name."),
    calls=("count", "How many times it was entered."),
    host_total_ns=("ns", "The sum of its durations."),
    host_mean_ns=("ns", "Its mean duration."),
    host_min_ns=("ns", "Its shortest duration."),
    host_max_ns=("ns", "Its longest duration."),
    device_total_ns=("ns", "The summed duration of the device work launched inside it, by `backward()` too."),
).shown_as(names_events=True)


def annotation_table(subject: Subject) -> Table:
    trace = subject.trace
    events, size = trace.events, len(trace.names)
    rows = events.timed(subject.chosen(events.of_kind(Kind.ANNOTATION)))
    # Those with any other role are the framework's.
    rows = rows[is_any(events.role[rows], int(Role.NONE), int(Role.CHECKPOINT), int(Role.EVALUATION))]
    name, length = events.name[rows], events.duration[rows]
    used = present(name, size)
    columns = {
        "name": trace.names.take(used),
        "calls": np.bincount(name, minlength=size)[used],
        "host_total_ns": sum_by(name, length, size)[used],
        "host_min_ns": -max_by(name, -length, size)[used],
        "host_max_ns": max_by(name, length, size)[used],
    }
    if len(rows) and trace.work_by_device and trace.capture.launch_evidence == "id":
        columns["device_total_ns"] = sum_by(name, _launched(trace, rows), size)[used]
    return ANNOTATIONS.filled(columns)


def merge_annotations(table: Table) -> Table:
    columns = dict(totalled(table, ["name"], host_min_ns=min, host_max_ns=max).columns)
    columns["host_mean_ns"] = means(columns["host_total_ns"], columns["calls"])
    return largest_first(Table(ANNOTATIONS, columns), "host_total_ns")


def _launched(trace: Trace, rows: Ids) -> Times:
    """For each annotation in `rows`, the summed duration of the device work launched during it."""
    events = trace.events
    origin = events.origin(events.work)
    origin, length = origin[origin >= 0], events.known_duration(events.work[origin >= 0])
    inside = subtree_sums(events, sum_by(origin, length, len(events)))[rows]

    # A call of backward() waits while a thread of its own launches the work, so nesting alone would miss it.
    backward = np.zeros(len(trace.tracks), bool)
    backward[events.track[events.with_role(Role.BACKWARD)]] = True
    backward[events.track[np.append(events.of_kind(Kind.STEP), events.forward[events.forward >= 0])]] = False
    aside = np.flatnonzero(backward[events.track[origin]])
    aside = aside[np.argsort(events.start[origin[aside]], kind="stable")]
    times, through = events.start[origin[aside]], np.concatenate([[0], np.cumsum(length[aside])])
    meanwhile = through[np.searchsorted(times, events.end(rows))] - through[np.searchsorted(times, events.start[rows])]
    total: Times = inside + meanwhile * (driving_tracks(trace) & ~backward)[events.track[rows]]
    return total
