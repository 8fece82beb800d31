"""Where the host stood still, and for which work."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from stepscope.derive.nesting import outermost
from stepscope.model.arrays import Array, follow, group_numbers, is_any, max_by
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace
from stepscope.readers.pytorch_names import is_upload
from stepscope.replay.queues import SLACK_NS, Queues

_CALL_NS = 10_000  # what a synchronising call costs when there is nothing to wait for, at most
_RETURN_NS = 100_000  # a waiting call returns within this of the work's end
_LONG_CALL_NS = 25_000
_FULL_QUEUE = 200
_RESUME_NS = 2_000_000  # a thread that waited for a collective runs again within this, on a busy machine too
_MOST_THREADS = 32


class Why(IntEnum):
    SYNC = 0  # the program asked to wait, or for a value
    UPLOAD = 1  # a copy to the device that holds the host until it is done
    FULL_QUEUE = 2
    COLLECTIVE = 3


@dataclass(frozen=True)
class Waits:
    begin: Array
    end: Array
    why: Array
    call: Array  # the host event, or -1
    # Pairs: a wait, and a row of Queues that it is for.
    waiter: Array
    awaited: Array
    return_ns: int  # from the end of device work to the end of the call that waited for it
    still: Intervals  # when no thread that drives the step was working


def waits_of(trace: Trace, queues: Queues, driving: Array, begin: int, end: int) -> Waits:
    events = trace.events
    calls = events.timed(events.of_kind(Kind.RUNTIME))
    # Where device work was not recorded, a wait for it can only be taken as it is.
    calls = calls[
        driving[events.track[calls]]
        & (events.start[calls] >= begin)
        & (events.start[calls] <= end)
        & bool(trace.work_by_device)
    ]
    syncs = calls[events.role[calls] == int(Role.WAIT)]
    copies = np.flatnonzero(queues.blocks & driving[events.track[queues.call]])
    stalled, stalled_for, is_full = _stalled_calls(
        trace, queues, calls[~np.isin(calls, np.append(syncs, queues.call[copies]), kind="table")]
    )
    uploads = trace.names.classify(events.name[queues.event[copies]], is_upload, bool)
    # An operator that copies to the device and then waits does so for that copy, even if the call itself returned.
    operators = events.operator[events.of_kind(Kind.COPY)]
    operators = operators[trace.names.classify(events.name[events.of_kind(Kind.COPY)], is_upload, bool)]
    ends_upload = np.isin(events.operator[syncs], operators[operators >= 0])

    call = np.concatenate([syncs, queues.call[copies], stalled])
    why = np.concatenate(
        [
            np.where(ends_upload, Why.UPLOAD, Why.SYNC),
            np.where(uploads, Why.UPLOAD, Why.SYNC),
            np.where(is_full, Why.FULL_QUEUE, Why.SYNC),
        ]
    )
    first, last = events.start[call] + events.duration[call].clip(max=_CALL_NS), events.end(call)
    waiter, awaited = [np.arange(len(syncs), len(call))], [np.append(copies, stalled_for)]
    for rows in queues.by_queue():
        # Which stream a call waits for is seldom recorded. It cannot be work that came later, or that ended after it.
        given = np.searchsorted(queues.issued_by(rows), events.start[syncs])
        done = np.searchsorted(np.maximum.accumulate(queues.end[rows]), events.end(syncs) + 4 * SLACK_NS, "right")
        latest = follow(rows, np.minimum(given, done) - 1)
        waiter.append(np.flatnonzero((latest >= 0) & ~queues.on_host[rows[0]]))
        awaited.append(latest[waiter[-1]])
    finished = max_by(np.concatenate(waiter), queues.end[np.concatenate(awaited)], len(call))
    returns = (last - finished.clip(min=first))[(finished > first) & (why != Why.FULL_QUEUE)]
    returns = returns[np.abs(returns) < _RETURN_NS]

    hosted, quiet_from = _waits_for_collectives(trace, queues, driving, begin, end)
    waiter.append(len(call) + np.arange(len(hosted)))
    first, last = np.append(first, quiet_from), np.append(last, queues.end[hosted])
    still = Intervals.union_of(first, last) - _working(trace, driving, call)
    why, call = np.append(why, np.full(len(hosted), Why.COLLECTIVE)), np.append(call, np.full(len(hosted), -1))
    return_ns = max(int(np.median(returns)), 0) if len(returns) >= 3 else SLACK_NS
    return Waits(first, last, why, call, np.concatenate(waiter), np.concatenate([*awaited, hosted]), return_ns, still)


def _stalled_calls(trace: Trace, queues: Queues, calls: Array) -> tuple[Array, Array, Array]:
    """Other calls that were far slower than their kind while the queue was full, or until it had just emptied."""
    events, work = trace.events, np.flatnonzero(~queues.on_host)
    group, examples = group_numbers(events.name[calls])
    usual = -max_by(group, -events.duration[calls], len(examples))[group]
    calls = calls[events.duration[calls] > np.maximum(5 * usual, _LONG_CALL_NS)]
    by_end = work[np.argsort(queues.end[work], kind="stable")]
    ended = np.searchsorted(queues.end[by_end], events.end(calls), "right")
    pending = np.searchsorted(np.sort(queues.issued[work]), events.start[calls]) - ended
    last = follow(by_end, ended - 1)
    last_end = follow(queues.end, last)
    is_drained = (
        (pending == 0) & (events.role[calls] == int(Role.ALLOCATION)) & (last_end > events.end(calls) - _RETURN_NS)
    )
    stalled = (last >= 0) & (last_end > events.start[calls]) & (follow(queues.issued, last) < events.start[calls])
    stalled &= (pending >= _FULL_QUEUE) | is_drained
    return calls[stalled], last[stalled], ~is_drained[stalled]


def _waits_for_collectives(trace: Trace, queues: Queues, driving: Array, begin: int, end: int) -> tuple[Array, Array]:
    """Waiting for a host collective leaves no event. It shows as a stretch without operators that ends with one."""
    events, hosted = trace.events, np.flatnonzero(queues.on_host & (queues.end > begin) & (queues.end <= end))
    if not len(hosted):
        return hosted, hosted
    rows = events.timed(
        np.flatnonzero(driving[events.track] & is_any(events.kind, *map(int, (Kind.OP, Kind.RUNTIME, Kind.STEP))))
    )
    edges = np.sort(np.concatenate([events.start[rows], events.end(rows), [begin, end]]))
    place = np.searchsorted(edges, queues.end[hosted])
    quiet_from, resumed = np.maximum(edges[place - 1], queues.issued[hosted]), edges[place]
    has_children = np.zeros(len(events) + 1, bool)
    has_children[events.parent[rows]] = True
    computing = rows[~has_children[rows] & (events.kind[rows] == int(Kind.OP)) & (events.role[rows] == int(Role.NONE))]
    computing = np.append(computing, events.with_role(Role.DATA_LOADING))
    waited = ~events.covered(computing[driving[events.track[computing]]]).contains(queues.end[hosted])
    waited &= resumed - queues.end[hosted] <= np.maximum((queues.end[hosted] - quiet_from) // 4, _RESUME_NS)
    return hosted[waited], np.minimum(quiet_from, queues.end[hosted])[waited]


def _working(trace: Trace, driving: Array, waiting: Array) -> Intervals:
    """The threads of a process share one timeline, which stands still only while none of them is in an operator."""
    events = trace.events
    working = events.covered(np.zeros(0, int))
    if driving.sum() > 1 and len(waiting):
        around = events.covered(waiting)
        is_near = events.touching(events.start[waiting].min(), events.end(waiting).max())
        rows = np.flatnonzero(is_near & driving[events.track] & (events.kind == int(Kind.OP)))
        rows = outermost(events, rows[around.within(events.start[rows], events.end(rows)) > 0])
        for track in np.unique(events.track[rows])[:_MOST_THREADS]:
            own = events.covered(rows[events.track[rows] == track])
            working |= own - events.covered(waiting[events.track[waiting] == track])
    return working
