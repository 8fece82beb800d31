"""Links each device task to its launch: task -> flow -> CANN call -> enclosing Dequeue -> matching Enqueue.

The Enqueue is the launch. It alone is on the operator's thread, and within the step that asked for the work.
"""

import numpy as np

from stepscope.formats.ascend import names, tasks
from stepscope.formats.editing import Editor
from stepscope.formats.slices import latest
from stepscope.model.arguments import Scope
from stepscope.model.arrays import UNKNOWN, Ids, Mask, Times, distinct, follow, group_numbers, latest_match, present
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Events, Links

TICKET_KEY = "correlation_id"  # shared by an Enqueue and its Dequeue
_LEAST_COMPILATION_NS = 5_000_000  # the same call only looks in a cache when the operator is compiled already


def classify_calls(editor: Editor, cann_calls: Ids) -> None:
    events, texts = editor.events, editor.draft.names
    enqueues, dequeues = (np.flatnonzero(editor.draft.in_category(each)) for each in ("enqueue", "dequeue"))
    events.kind[np.concatenate([cann_calls, enqueues, dequeues])] = Kind.RUNTIME
    events.role[cann_calls] = texts.classify(events.name[cann_calls], names.role_of_call)
    long = cann_calls[events.duration[cann_calls] >= _LEAST_COMPILATION_NS]
    events.role[editor.named(long, names.is_compiler)] = Role.COMPILATION
    events.role[dequeues] = Role.RELAY
    events.role[events.name == texts.find("empty_tensor")] = Role.SETUP

    # torch_npu wraps each Enqueue in a range such as `aclnnMm`. Within an operator that is a call, as on any device.
    entries = {name.partition("@")[2] for name in texts.take(present(events.name[dequeues], len(texts)))}
    operators = events.of_kind(Kind.OP)
    wrappers = editor.named(operators, lambda name: names.is_wrapper(name) or (name in entries and "::" not in name))
    others = np.setdiff1d(operators, wrappers, assume_unique=True)
    for track in editor.tracks_of(wrappers):
        own = wrappers[events.track[wrappers] == track]
        inside = own[events.covered(others[events.track[others] == track]).contains(events.start[own])]
        events.kind[inside], events.role[inside] = Kind.RUNTIME, Role.NONE


def link(editor: Editor, cann_calls: Ids, rows: Ids, links: Links) -> tuple[Ids, Ids]:
    """`rows` are the device's tasks. Returns the work that has a launch, and those launches."""
    events, queue = editor.events, _TaskQueue(editor, cann_calls)
    issues, issue = _flows_into(editor, "HostToDevice", rows)
    launch, entry = _find_launches(editor, queue, cann_calls, rows, issue)
    is_work, is_copy = events.kind[rows] >= int(Kind.KERNEL), events.kind[rows] == int(Kind.COPY)
    lost = _calls_with_lost_kernels(editor, queue, issues, launch, has_work=bool(is_work.any()))
    tasks.name_copies(editor, rows[is_copy], entry[is_copy])

    work, launch = rows[is_work], launch[is_work]
    by_call, is_kernel = follow(events.kind, launch, 0) == int(Kind.RUNTIME), events.kind[work] == int(Kind.KERNEL)
    events.role[queue.enqueues] = editor.draft.names.classify(queue.entries, names.role_of_call)
    events.role[launch[by_call & ~is_kernel]] = Role.COPY_CALL
    events.role[np.append(lost, launch[by_call & is_kernel])] = Role.LAUNCH
    _correlate(events, work, launch, by_call, links.correlation)
    by_operator = ~by_call & (launch >= 0)
    links.operators = links.launches = work[by_operator], launch[by_operator]
    is_linked = np.isin(work, events.timed(work[launch >= 0]))
    return work[is_linked], launch[is_linked]


def _calls_with_lost_kernels(editor: Editor, queue: "_TaskQueue", issues: Ids, launch: Ids, *, has_work: bool) -> Ids:
    """The calls that issued a task which is not in the file. `issues` are the marks that start tasks' flows."""
    marks, texts = editor.draft.marks, editor.draft.names
    call, entry = queue.at(marks.track[issues], marks.start[issues])
    if not has_work:
        call, entry = np.append(call, queue.enqueues), np.append(entry, queue.entries)
    return call[(call >= 0) & ~texts.classify(entry, names.is_bookkeeping, bool) & ~np.isin(call, launch)]


def _correlate(events: Events, work: Ids, launch: Ids, by_call: Mask, correlation: Ids) -> None:
    """Numbers calls and their work by time, from 1. Unlinked work before all linked work gets 0: queued earlier."""
    calls = distinct(launch[by_call])
    correlation[calls[np.argsort(events.start[calls], kind="stable")]] = np.arange(1, len(calls) + 1)
    correlation[work[by_call]] = correlation[launch[by_call]]
    linked, unlinked = events.placed(work[launch >= 0]), events.placed(work[launch < 0])
    if len(linked):
        correlation[unlinked[events.start[unlinked] < events.start[linked].min()]] = 0


def _find_launches(editor: Editor, queue: "_TaskQueue", cann_calls: Ids, rows: Ids, issue: Ids) -> tuple[Ids, Ids]:
    """Each task's launch, or -1, and the name id of its queue entry. `issue` is the mark that starts its flow."""
    events, marks = editor.events, editor.draft.marks
    track, time = follow(marks.track, issue), follow(marks.start, issue, UNKNOWN)
    # Not every version draws a flow to every task.
    connection, own = (editor.integers(each, "connection_id") for each in (rows, cann_calls))
    call = latest(events, cann_calls, own, rows, connection, or_next=True)
    known = (issue < 0) & (call >= 0) & (connection >= 0)
    track[known], time[known] = events.track[call[known]], events.start[call[known]]
    launch, entry = queue.at(track, time)

    # The flow from the operator serves where the chain breaks, as it does at level 0 without the task queue.
    source = _flows_into(editor, "async_npu", rows)[1]
    ranges = events.placed(np.flatnonzero(editor.draft.in_category("cpu_op")))
    caller = _enclosing(events, ranges, follow(marks.track, source), follow(marks.start, source, UNKNOWN))
    is_broken = (launch < 0) | ((caller >= 0) & (follow(events.track, launch) != follow(events.track, caller)))
    launch = np.where(is_broken, caller, launch)

    _pair_loose_copies(editor, queue, rows, launch, entry)
    return launch, entry


def _pair_loose_copies(editor: Editor, queue: "_TaskQueue", rows: Ids, launch: Ids, entry: Ids) -> None:
    """Fills in `launch` and `entry` for unlinked copies, if as many unused requests lie between linked tasks."""
    events = editor.events
    stream, start = events.track[rows], events.start[rows]
    loose = np.flatnonzero((events.kind[rows] == int(Kind.COPY)) & (launch < 0) & (start != UNKNOWN))
    loose, linked = loose[np.lexsort((start[loose], stream[loose]))], np.flatnonzero(launch >= 0)
    is_copy = editor.draft.names.classify(queue.entries, names.is_copy, bool)
    asking = np.flatnonzero(is_copy & ~np.isin(queue.enqueues, launch))
    asking = asking[np.argsort(events.start[queue.enqueues[asking]], kind="stable")]
    asked_at = events.start[queue.enqueues[asking]]

    def requests_before_neighbour(sign: int, missing: int) -> Ids:
        near = latest_match(stream[linked], sign * start[linked], stream[loose], sign * start[loose])
        return np.searchsorted(asked_at, follow(events.start[launch[linked]], near, missing))

    first, end = requests_before_neighbour(1, UNKNOWN), requests_before_neighbour(-1, np.iinfo(np.int64).max)
    run, leaders = group_numbers(stream[loose], first, end)
    place = np.arange(len(loose)) - leaders[run]
    fits = (np.bincount(run)[run] == end - first) & (place < end - first)
    chosen = asking[(first + place)[fits]]
    launch[loose[fits]], entry[loose[fits]] = queue.enqueues[chosen], queue.entries[chosen]


class _TaskQueue:
    def __init__(self, editor: Editor, cann_calls: Ids) -> None:
        events = self._events = editor.events
        self.enqueues = events.placed(np.flatnonzero(editor.draft.in_category("enqueue")))
        self._dequeues = events.placed(events.with_role(Role.RELAY))
        self._direct = events.placed(cann_calls)
        put, taken = (editor.argument(each, TICKET_KEY) for each in (self.enqueues, self._dequeues))
        found = latest_match(put, events.start[self.enqueues], taken, events.start[self._dequeues], or_next=True)
        found[taken == UNKNOWN] = -1
        self._enqueue = np.full(len(events), -1, np.int32)
        self._enqueue[self._dequeues] = follow(self.enqueues, found)
        self.entries = events.name[self.enqueues]  # what each is for, which older versions say only on the Dequeue
        self.entries[found[found >= 0]] = events.name[self._dequeues[found >= 0]]

    def at(self, track: Ids, time: Times) -> tuple[Ids, Ids]:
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


def _flows_into(editor: Editor, category: str, rows: Ids) -> tuple[Times, Ids]:
    """Returns the start marks of all flows of a category, and that of the flow into each of `rows`, or -1."""
    draft, events, marks = editor.draft, editor.events, editor.draft.marks
    flows = np.flatnonzero(marks.category == draft.names.find(category))
    starts, ends = flows[marks.phase[flows] == ord("s")], flows[marks.phase[flows] == ord("f")]
    end = follow(ends, latest_match(marks.track[ends], marks.start[ends], events.track[rows], events.start[rows]))
    ends_here = np.flatnonzero((end >= 0) & (follow(marks.start, end) == events.start[rows]))
    own, wanted = (draft.arguments.cells_of(marks, each, "id", scope=Scope.OUTER) for each in (starts, end[ends_here]))
    found = latest_match(own, marks.start[starts], wanted, events.start[rows[ends_here]], or_next=True)
    source = np.full(len(rows), -1)
    source[ends_here] = np.where(wanted == UNKNOWN, -1, follow(starts, found))
    return starts, source
