"""Links each device task to its launch: task -> flow -> CANN call -> enclosing Dequeue -> matching Enqueue.

The Enqueue is the launch. It alone is on the operator's thread, and within the step that asked for the work.
"""

import numpy as np

from stepscope.formats.ascend import names, tasks
from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.model.arguments import Scope
from stepscope.model.arrays import (
    UNKNOWN,
    Array,
    Ids,
    Integers,
    Times,
    distinct,
    follow,
    group_numbers,
    is_any,
    latest_match,
    present,
)
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Events, Links

TICKET_KEY = "correlation_id"  # shared by an Enqueue and its Dequeue
_LEAST_COMPILATION_NS = 5_000_000  # the same call only looks in a cache when the operator is compiled already


def classify_calls(draft: JsonDraft, cann_calls: Array) -> None:
    events, texts = draft.events, draft.names
    enqueues, dequeues = (np.flatnonzero(draft.in_category(each)) for each in ("enqueue", "dequeue"))
    events.kind[np.concatenate([cann_calls, enqueues, dequeues])] = Kind.RUNTIME
    events.role[cann_calls] = texts.classify(events.name[cann_calls], names.role_of_call)
    long = cann_calls[events.duration[cann_calls] >= _LEAST_COMPILATION_NS]
    events.role[long[texts.classify(events.name[long], names.is_compiler, bool)]] = Role.COMPILATION
    events.role[dequeues] = Role.RELAY
    events.role[events.name == texts.find("empty_tensor")] = Role.SETUP

    # torch_npu wraps each Enqueue in a range such as `aclnnMm`. Within an operator that is a call, as on any device.
    entries = {name.partition("@")[2] for name in texts.take(present(events.name[dequeues], len(texts)))}
    operators = events.of_kind(Kind.OP)
    is_wrapper = texts.classify(
        events.name[operators], lambda name: names.is_wrapper(name) or (name in entries and "::" not in name), bool
    )
    wrappers, others = operators[is_wrapper], operators[~is_wrapper]
    for track in present(events.track[wrappers], len(draft.tracks)).tolist():
        own = wrappers[events.track[wrappers] == track]
        inside = own[events.covered(others[events.track[others] == track]).contains(events.start[own])]
        events.kind[inside], events.role[inside] = Kind.RUNTIME, Role.NONE


def link(draft: JsonDraft, cann_calls: Array, rows: Ids, links: Links) -> tuple[Ids, Ids]:
    """`rows` are the device's tasks. Returns the work that has a launch, and those launches."""
    events, marks, texts = draft.events, draft.marks, draft.names
    queue = _TaskQueue(draft, cann_calls)
    issues, issue = _flows_into(draft, "HostToDevice", rows)
    launch, entry = _find_launches(draft, queue, cann_calls, rows, issue)

    is_work = events.kind[rows] >= int(Kind.KERNEL)
    is_copy = is_work & (events.kind[rows] != int(Kind.KERNEL))
    is_call = follow(events.kind, launch, 0) == int(Kind.RUNTIME)
    # A call that issued a task which is not in the file has lost its kernel.
    issuer, issued = queue.at(marks.track[issues], marks.start[issues])
    if not is_work.any():
        issuer, issued = np.append(issuer, queue.enqueues), np.append(issued, queue.entries)
    lost = issuer[(issuer >= 0) & ~texts.classify(issued, names.is_bookkeeping, bool) & ~np.isin(issuer, launch)]
    events.role[queue.enqueues] = texts.classify(queue.entries, names.role_of_call)
    events.role[launch[is_call & is_copy]] = Role.COPY_CALL
    events.role[np.append(lost, launch[is_call & is_work & ~is_copy])] = Role.LAUNCH
    copies = events.kind[rows] == int(Kind.COPY)
    tasks.name_copies(draft, rows[copies], entry[copies])

    # Correlation ids number the calls by time, from 1. Unlinked work before all linked work gets 0: queued earlier.
    used = distinct(launch[is_work & is_call])
    links.correlation[used[np.argsort(events.start[used], kind="stable")]] = np.arange(1, len(used) + 1)
    links.correlation[rows[is_work & is_call]] = links.correlation[launch[is_work & is_call]]
    linked = events.placed(rows[is_work & (launch >= 0)])
    unlinked = events.placed(rows[is_work & (launch < 0)])
    if len(linked):
        links.correlation[unlinked[events.start[unlinked] < events.start[linked].min()]] = 0
    by_operator = is_work & ~is_call & (launch >= 0)
    links.operators = links.launches = rows[by_operator], launch[by_operator]
    is_linked = np.isin(rows, events.timed(linked))
    return rows[is_linked], launch[is_linked]


def _find_launches(
    draft: JsonDraft, queue: "_TaskQueue", cann_calls: Array, rows: Ids, issue: Integers
) -> tuple[Ids, Integers]:
    """Each task's launch, or -1, and the name id of its queue entry. `issue` is the mark that starts its flow."""
    events, marks = draft.events, draft.marks
    track, time = follow(marks.track, issue), follow(marks.start, issue, UNKNOWN)
    # Not every version draws a flow to every task.
    connection, own = (draft.arguments.integers(events, each, "connection_id") for each in (rows, cann_calls))
    call = latest_match(own, events.start[cann_calls], connection, events.start[rows], or_next=True)
    known = (issue < 0) & (call >= 0) & (connection >= 0)
    track[known], time[known] = events.track[cann_calls[call[known]]], events.start[cann_calls[call[known]]]
    launch, entry = queue.at(track, time)

    # The flow from the operator serves where the chain breaks, as it does at level 0 without the task queue.
    source = _flows_into(draft, "async_npu", rows)[1]
    ranges = events.placed(np.flatnonzero(draft.in_category("cpu_op")))
    caller = _enclosing(events, ranges, follow(marks.track, source), follow(marks.start, source, UNKNOWN))
    is_broken = (launch < 0) | ((caller >= 0) & (follow(events.track, launch) != follow(events.track, caller)))
    launch = np.where(is_broken, caller, launch)

    _pair_loose_copies(draft, queue, rows, launch, entry)
    return launch, entry


def _pair_loose_copies(draft: JsonDraft, queue: "_TaskQueue", rows: Ids, launch: Ids, entry: Integers) -> None:
    """Fills in `launch` and `entry` for unlinked copies, if as many unused requests lie between linked tasks."""
    events = draft.events
    stream, start = events.track[rows], events.start[rows]
    loose = np.flatnonzero((events.kind[rows] == int(Kind.COPY)) & (launch < 0) & (start != UNKNOWN))
    loose, linked = loose[np.lexsort((start[loose], stream[loose]))], np.flatnonzero(launch >= 0)
    asking = np.flatnonzero(draft.names.classify(queue.entries, names.is_copy, bool) & ~np.isin(queue.enqueues, launch))
    asking = asking[np.argsort(events.start[queue.enqueues[asking]], kind="stable")]

    def requests_before_neighbour(sign: int, missing: int) -> Array:
        near = latest_match(stream[linked], sign * start[linked], stream[loose], sign * start[loose])
        return np.searchsorted(
            events.start[queue.enqueues[asking]], follow(events.start[launch[linked]], near, missing)
        )

    first, end = requests_before_neighbour(1, UNKNOWN), requests_before_neighbour(-1, np.iinfo(np.int64).max)
    run, leaders = group_numbers(stream[loose], first, end)
    place = np.arange(len(loose)) - leaders[run]
    fits = (np.bincount(run)[run] == end - first) & (place < end - first)
    chosen = asking[(first + place)[fits]]
    launch[loose[fits]], entry[loose[fits]] = queue.enqueues[chosen], queue.entries[chosen]


class _TaskQueue:
    def __init__(self, draft: JsonDraft, cann_calls: Array) -> None:
        events = self._events = draft.events
        self.enqueues = events.placed(np.flatnonzero(draft.in_category("enqueue")))
        self._dequeues = events.placed(events.with_role(Role.RELAY))
        self._direct = events.placed(cann_calls)
        put, taken = (draft.arguments.cells_of(events, each, TICKET_KEY) for each in (self.enqueues, self._dequeues))
        found = latest_match(put, events.start[self.enqueues], taken, events.start[self._dequeues], or_next=True)
        found[taken == UNKNOWN] = -1
        self._enqueue = np.full(len(events), -1, np.int32)
        self._enqueue[self._dequeues] = follow(self.enqueues, found)
        self.entries = events.name[self.enqueues]  # what each is for, which older versions say only on the Dequeue
        self.entries[found[found >= 0]] = events.name[self._dequeues[found >= 0]]

    def at(self, track: Ids, time: Times) -> tuple[Array, Array]:
        """For each track and time in CANN: the program's call that led to it, or -1, and the name id of its entry."""
        events = self._events
        dequeue, direct = (_enclosing(events, rows, track, time) for rows in (self._dequeues, self._direct))
        # What the queue's own thread does outside any Dequeue was enqueued before the recording began.
        direct[np.isin(track, events.track[self._dequeues])] = -1
        call = np.where(dequeue >= 0, follow(self._enqueue, dequeue), direct)
        return call, follow(events.name, np.where(dequeue >= 0, dequeue, direct), 0)


def _enclosing(events: Events, rows: Ids, track: Ids, time: Times) -> Ids:
    """For each track and time, the last of `rows` to start there if it is still running, else -1."""
    found = follow(rows, latest_match(events.track[rows], events.start[rows], track, time))
    # A call's start is rounded, and its length is a float.
    is_open = follow(events.start, found, UNKNOWN) + follow(events.duration, found, 0).clip(0) + 1 >= time
    return np.where(is_open & (time != UNKNOWN), found, -1)


def _flows_into(draft: JsonDraft, category: str, rows: Ids) -> tuple[Times, Ids]:
    """Returns the start marks of all flows of a category, and that of the flow into each of `rows`, or -1."""
    events, marks = draft.events, draft.marks
    flows = np.flatnonzero((marks.category == draft.names.find(category)) & is_any(marks.phase, *b"sf"))
    starts, ends = flows[marks.phase[flows] == ord("s")], flows[marks.phase[flows] == ord("f")]
    end = follow(ends, latest_match(marks.track[ends], marks.start[ends], events.track[rows], events.start[rows]))
    ends_here = np.flatnonzero((end >= 0) & (follow(marks.start, end) == events.start[rows]))
    own, wanted = (draft.arguments.cells_of(marks, each, "id", scope=Scope.OUTER) for each in (starts, end[ends_here]))
    found = latest_match(own, marks.start[starts], wanted, events.start[rows[ends_here]], or_next=True)
    source = np.full(len(rows), -1)
    source[ends_here] = np.where(wanted == UNKNOWN, -1, follow(starts, found))
    return starts, source
