"""How busy each family of a device's engines was, how much of that the others hid, and which nodes ran on it."""

from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from stepscope.analyses.merging import concatenated, largest_first, stacked
from stepscope.derive.nesting import outermost
from stepscope.model.answer import TRACE_AND_DEVICE, TRACE_ID, Answer, ColumnSpecs, Row, Schema, Table
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Times, group_numbers, listed, max_by, present, sum_by
from stepscope.model.intervals import Intervals, covered_by
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.message import joined, say, sentences, term
from stepscope.model.subject import Subject
from stepscope.model.trace import Device, Trace

_TIMES: ColumnSpecs = {
    "busy_ns": ("ns", "Time with any of its work running; work on several engines at once counts once."),
    "overlapped_ns": ("ns", "The part of that in which another family was busy too."),
    "exposed_ns": ("ns", "The rest, in which no other family was busy."),
}
ENGINES = Schema.of(
    "engines",
    "Each family of engines, busiest first.",
    **TRACE_AND_DEVICE,
    engine=("text", "The family, such as `MME` or `TPC`; if the trace names none, the class of work."),
    **_TIMES,
    busy_share=("share", "Its busy time, as a part of the time from the device's first work to its last."),
    units=("count", "How many of its engines, or streams, had work."),
)
NODES = Schema.of(
    "nodes",
    "Each node of the graphs on each family, busiest first.",
    **TRACE_AND_DEVICE,
    engine=("text", "The family."),
    name=("text", "The node's name where it is recorded, else the event's."),
    operation=("text", "What the node computes."),
    **_TIMES,
    events=("count", "Its events: one for each engine each time it ran, or one for each row of a per-node table."),
).shown_as("Graph nodes", names_events=True)
GRAPHS = Schema.of(
    "graphs",
    "Each compiled graph (on Gaudi, a recipe), busiest first.",
    **TRACE_AND_DEVICE,
    graph=("id", "The producer's number for it."),
    name=("text", "Its name."),
    launches=("count", "How many times the host launched it; unknown if no launch names its graph."),
    busy_ns=("ns", "Time with any of its work running."),
).shown_as("Compiled graphs")
HOST = Schema.of(
    "host",
    "What kept the host from feeding the device. Unknown where the capture would not have recorded it.",
    trace_id=TRACE_ID,
    activity=("text", "`compilation` of a graph by the runtime, `graph-cut` (`mark_step`) or `cpu-fallback`."),
    calls=("count", "How many times it happened. A call inside another of its kind is part of that one."),
    total_ns=("ns", "The sum of their durations."),
).shown_as("Host activity")
TABLES = (ENGINES, NODES, GRAPHS, HOST)


_CLASSES = (term("compute"), term("communication"), term("copy"))
_ACTIVITIES = {
    Role.COMPILATION: say("graph compilations"),
    Role.GRAPH_CUT: say("graph cuts (mark_step)"),
    Role.CPU_FALLBACK: say("CPU fallbacks"),
}


def per_trace(subject: Subject) -> Answer:
    trace = subject.trace
    work = subject.chosen(trace.events.work)
    work = work[np.argsort(trace.track_device[trace.events.track[work]], kind="stable")]
    device_of = trace.track_device[trace.events.track[work]]
    labels, label = _labels(trace, work)
    by_device = [Answer.empty((ENGINES, NODES, GRAPHS))]
    for number, device in trace.device_by_id.items():
        own = slice(*np.searchsorted(device_of, [number, number + 1]))
        if len(rows := work[own]):
            where = {"trace_id": subject.trace_id, "device_id": number}
            families = {labels[each]: rows[label[own] == each] for each in present(label[own], len(labels)).tolist()}
            tables = [*_families(trace, device, families, where), GRAPHS.filled(_graphs(subject, rows), **where)]
            by_device.append(Answer([largest_first(table, "busy_ns") for table in tables]))
    host = _host(subject)
    return Answer([*concatenated(by_device).tables, host], [*_notes(subject, host)])


def _labels(trace: Trace, work: Ids) -> tuple[list[str], Integers]:
    """The names of the engine families, and each piece of work's index into them."""
    events = trace.events
    cells, inverse = np.unique(trace.cells(work, "engine"), return_inverse=True)
    stated = [str(trace.arguments.value(cell) or "") for cell in cells.tolist()]
    labels = list(dict.fromkeys([*_CLASSES, *filter(None, [*stated, *(track.engine for track in trace.tracks)])]))
    named = np.array([labels.index(track.engine) if track.engine else -1 for track in trace.tracks], int)
    named = named[events.track[work]]
    # Where one stream feeds several families, each piece of work names its own.
    named = np.where(named >= 0, named, np.array([labels.index(each) if each else -1 for each in stated], int)[inverse])
    is_communication, is_copy = events.family[work] == int(Family.COMMUNICATION), events.kind[work] == int(Kind.COPY)
    return labels, np.select([named >= 0, is_communication, is_copy], [named, 1, 2], 0)


def _families(trace: Trace, device: Device, families: dict[str, Ids], where: Row) -> tuple[Table, Table]:
    busy = {family: trace.events.covered(rows) for family, rows in families.items()}
    whole = reduce(or_, busy.values())
    span = int(whole.end[-1] - whole.start[0]) if len(whole.start) else 0
    engines, nodes = [], []
    for family, rows in families.items():
        own, others = busy[family], reduce(or_, (busy[other] for other in busy if other != family), Intervals.none())
        row: Row = {"engine": family}
        if len(own.start):
            row |= _times(own.length, own.length - int(others.within(own.start, own.end).sum()))
            row["busy_share"] = own.length / span if span else None
        else:
            totals = device.engine_totals.get(family, {})
            row |= _times(totals.get("busy_ns"), totals.get("exposed_ns"))
        if not device.engine_totals:
            row["units"] = len(present(trace.events.track[rows], len(trace.tracks)))
        engines.append(row)
        nodes.append(_nodes(trace, rows, others, where | {"engine": family}))
    return ENGINES.table(engines, **where), stacked(nodes)


def _times(busy: int | None, exposed: int | None) -> Row:
    overlapped = None if busy is None or exposed is None else max(busy - exposed, 0)
    return {"busy_ns": busy, "overlapped_ns": overlapped, "exposed_ns": exposed}


def _unions(trace: Trace, rows: Ids, group: Ids) -> tuple[Ids, Times, Times]:
    """The union of each group's events as disjoint intervals: each interval's group, start and end."""
    events = trace.events
    is_timed = (events.start[rows] != UNKNOWN) & (events.duration[rows] >= 0)
    rows, group = rows[is_timed], np.tile(group[is_timed], 2)
    time = np.concatenate([events.start[rows], events.end(rows)])
    order = np.lexsort((time, group))
    # The count of running events is back at 0 where a group ends, so one running sum serves all.
    running = np.flatnonzero(np.cumsum(np.where(order < len(rows), 1, -1)) > 0)
    return group[order[running]], time[order[running]], time[order[running + 1]]


def _nodes(trace: Trace, rows: Ids, others: Intervals, where: Row) -> Table:
    events = trace.events
    node, operation = trace.cells(rows, "node"), trace.cells(rows, "operation")
    group, examples = group_numbers(events.name[rows], node)
    owner, start, end = _unions(trace, rows, group)
    size = len(examples)
    busy, hidden = sum_by(owner, end - start, size), sum_by(owner, others.within(start, end), size)
    is_timed, counts = np.bincount(owner, minlength=size) > 0, np.bincount(group)
    stated = trace.arguments.integers(events, rows[examples], *trace.capture.argument_keys.get("exposed_ns", ()))
    # A row of a per-node table has a length, but no place in time.
    length = events.duration[rows[examples]]
    is_stated = ~is_timed & (counts == 1) & (length >= 0)
    busy, exposed = np.where(is_timed, [busy, busy - hidden], [length, stated])
    is_split = is_timed | (is_stated & (stated >= 0))
    names = trace.names.take(events.name[rows[examples]])
    own_names, operations = (
        trace.arguments.described(cells[examples], lambda value: str(value) if value else None)
        for cells in (node, operation)
    )
    columns = {
        "name": [own or name for own, name in zip(own_names, names, strict=True)],
        "operation": [what or (own and name) for what, own, name in zip(operations, own_names, names, strict=True)],
        "busy_ns": listed(busy, is_timed | is_stated),
        "overlapped_ns": listed((busy - exposed).clip(0), is_split),
        "exposed_ns": listed(exposed, is_split),
        "events": counts,
    }
    return NODES.filled(columns, **where)


def _graphs(subject: Subject, work: Ids) -> dict[str, Any]:
    trace, events = subject.trace, subject.trace.events

    def with_graphs(rows: Ids) -> tuple[Ids, Integers]:
        graph = trace.arguments.integers(events, rows, *trace.capture.argument_keys.get("graph", ()))
        return rows[graph > 0], graph[graph > 0]

    work, graph = with_graphs(events.timed(work))
    if not len(work):
        return {}
    numbers, group = np.unique(graph, return_inverse=True)
    all_calls = outermost(events, with_graphs(events.with_role(Role.LAUNCH))[0])
    calls, launched = with_graphs(subject.chosen(all_calls))
    ran = np.isin(launched, numbers)
    call_group = np.searchsorted(numbers, launched[ran])
    # Either side may leave the name empty.
    name = trace.cells(np.concatenate([work, calls[ran]]), "graph_name")
    name[name == trace.arguments.values.find('""') * 2 + 1] = UNKNOWN
    name = max_by(np.concatenate([group, call_group]), name, len(numbers))
    return {
        "graph": numbers,
        "name": [None if cell == UNKNOWN else str(trace.arguments.value(cell)) for cell in name],
        "launches": np.bincount(call_group, minlength=len(numbers)) if len(all_calls) else [None] * len(numbers),
        "busy_ns": covered_by(group, events.start[work], events.end(work), len(numbers)),
    }


def _host(subject: Subject) -> Table:
    trace, events = subject.trace, subject.trace.events
    rows = []
    for role in _ACTIVITIES if trace.capture.launch_evidence == "graph" else ():
        found = events.with_role(role)
        if role == Role.COMPILATION:  # a framework's own compiler has this role too
            found = found[events.kind[found] == int(Kind.RUNTIME)]
        row: Row = {"trace_id": subject.trace_id, "activity": role.label}
        if len(found) or role in trace.capture.recorded_roles:
            calls = subject.chosen(outermost(events, found))
            is_timed = not len(calls) or len(events.timed(calls))
            row |= {"calls": len(calls), "total_ns": int(events.known_duration(calls).sum()) if is_timed else None}
        rows.append(row)
    return HOST.table(rows)


def _notes(subject: Subject, host: Table) -> Iterator[str]:
    trace, capture, work = subject.trace, subject.trace.capture, subject.trace.events.work
    if capture.missing_device_time:
        yield say("The device's busy time is unknown: {why}.", why=capture.missing_device_time)
    elif not len(work):
        yield say("The trace holds no device work, so no engine has a figure.")
    elif not any(track.engine for track in trace.tracks) and (trace.cells(work, "engine") == UNKNOWN).all():
        yield say(
            "The trace does not say which engine ran what, so work is split into compute, communication and copies."
        )
    yield from (caveat.message for caveat in capture.caveats if caveat.level == "warning")
    if capture.lost_bytes or any(kind.severity == "lost" for kind, _, _ in trace.faults.tally()):
        yield say("Part of the file is lost or unusable, so engines may have been busier: see `stepscope health`.")
    if capture.launch_evidence is None:
        yield say("The file holds no host calls, so compilations, graph cuts and CPU fallbacks are unknown.")
    by_option: dict[str | None, list[str]] = {}
    for role, phrase in _ACTIVITIES.items():
        if host.where(activity=role.label, calls=None):
            by_option.setdefault(capture.options.get(role.label or ""), []).append(phrase)
    for option, phrases in by_option.items():
        missing = say("Not recorded: {activities}.", activities=joined(", ", phrases))
        yield sentences(missing, say("To count them, {option}.", option=option) if option else "")
