"""The time of the user's own functions and lines, from sampled stacks or else from recorded frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepscope.analyses.merging import largest_first, stacked, summed
from stepscope.derive.nesting import nearest
from stepscope.derive.samples import chosen_time, is_sample, users_samples
from stepscope.knowledge.python_frames import is_comprehension, is_users_function, parse
from stepscope.model.answer import Answer, Schema, Table
from stepscope.model.arrays import Ids, Integers, Mask, Times, follow, sum_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace

_PLACE: dict[str, Any] = {
    "function": ("text", "The function's name. Those of one name in one file count as one."),
    "file": ("text", "Its file, as the trace names it."),
    "process": ("text", "`main`, or `loader` for the loader's worker processes."),
}
FUNCTIONS = Schema.of(
    "functions",
    "Your own functions, by self time. Times are wall time on the host, summed over threads and workers.",
    **_PLACE,
    total_ns=("ns", "The time in it and in all that it calls. A recursive call counts once."),
    self_ns=("ns", "The same outside your other functions, so with the libraries and operators that it calls."),
    hottest_line=("id", "Its line with the most self time. Unknown without samples."),
    line_self_ns=("ns", "That line's self time."),
).shown_as("Your functions")
LINES = Schema.of(
    "lines",
    "Their sampled lines, by self time.",
    **_PLACE,
    line=("id", "The line's number."),
    total_ns=("ns", "The time in it and in all that it calls."),
    self_ns=("ns", "The same outside your other functions."),
).shown_as("Your lines")
TABLES = (FUNCTIONS, LINES)


def per_trace(subject: Subject) -> Answer:
    trace, events = subject.trace, subject.trace.events
    if is_sampled := bool(is_sample(events).any()):
        rows = users_samples(trace)
        note = say("Times are estimated from samples a few milliseconds apart, so shorter times are rough.")
    elif len(rows := events.of_kind(Kind.PYTHON)):
        rows = rows[trace.names.classify(events.name[rows], is_users_function, bool)]
        note = say("Times are from recorded calls, which slow Python down and do not say which line ran.")
    else:
        return Answer.empty(TABLES, subject.lacks(say("No Python stack was recorded"), "stacks"))
    # A comprehension is a part of the line that it is in.
    rows = events.timed(rows[~trace.names.classify(events.name[rows], is_comprehension, bool)])
    if not len(rows):
        return Answer.empty(TABLES, say("Every recorded Python frame is a library's."))
    in_worker = events.role[rows] == int(Role.WORKER_SAMPLE)
    parts = [_tables(subject, rows[mask], name) for name, mask in (("main", ~in_worker), ("loader", in_worker))]
    functions, lines = (stacked(same) for same in zip(*parts, strict=True))
    return Answer([functions, lines if is_sampled else LINES.table([])], [note])


def combine(answers: Sequence[Answer]) -> Answer:
    return summed(answers, functions=[*_PLACE], lines=[*_PLACE, "line"])


def merge(answers: Sequence[Answer]) -> Answer:
    whole = combine(answers)
    functions, lines = (largest_first(whole[name], "self_ns", "total_ns") for name in ("functions", "lines"))
    hottest = {tuple(row[key] for key in _PLACE): row for row in list(lines.rows())[::-1] if row["self_ns"]}
    rows = list(functions.rows())
    for row in rows:
        if line := hottest.get(tuple(row[key] for key in _PLACE)):
            row |= {"hottest_line": line["line"], "line_self_ns": line["self_ns"]}
    return Answer([FUNCTIONS.table(rows), lines], whole.notes)


def _tables(subject: Subject, rows: Ids, process: str) -> tuple[Table, Table]:
    trace, events = subject.trace, subject.trace.events
    time = chosen_time(subject, rows)
    caller = follow(nearest(events, rows), events.parent[rows])
    is_called = caller >= 0
    own = np.maximum(time - sum_by(np.searchsorted(rows, caller[is_called]), time[is_called], len(rows)), 0)
    names, name = np.unique(events.name[rows], return_inverse=True)
    frames = [parse(text) for text in trace.names.take(names)]
    tables = []
    for schema, width in ((FUNCTIONS, 2), (LINES, 3)):
        places = [(frame.function, frame.file, frame.line)[:width] if frame else () for frame in frames]
        numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
        group = np.array([numbers[place] for place in places], np.int64)[name]
        totals = sum_by(group, time * _is_outermost(trace, rows, group), len(numbers)).tolist()
        found = zip(numbers, totals, sum_by(group, own, len(numbers)).tolist(), strict=True)
        table = (
            dict(zip(("function", "file", "line"), place, strict=False), total_ns=total, self_ns=self_ns)
            for place, total, self_ns in found
            if place and total
        )
        tables.append(schema.table(table, process=process))
    return tables[0], tables[1]


def _is_outermost(trace: Trace, rows: Ids, group: Integers) -> Mask:
    """Which of `rows` are inside no other of their group."""
    events = trace.events
    is_outermost = np.ones(len(rows), bool)
    if len(rows):
        track, start = events.track[rows], events.start[rows]
        order = np.lexsort((events.depth[rows], start, track, group))
        run = np.cumsum(np.append([0], (np.diff(group[order]) != 0) | (np.diff(track[order]) != 0)))
        # By ranks, so that adding the run's number to keep runs apart cannot overflow.
        ends: Times = np.unique(events.end(rows)[order], return_inverse=True)[1] + run * len(rows)
        is_outermost[order[1:]] = ends[1:] > np.maximum.accumulate(ends)[:-1]
    return is_outermost
