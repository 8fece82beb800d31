"""Runtime calls that held their thread: synchronisations, blocking copies, and calls that the device stalled."""

import numpy as np

from stepscope.derive.launches import streams_of
from stepscope.derive.memo import once_per_trace
from stepscope.derive.waits.table import Waits, Why
from stepscope.knowledge.pytorch_names import is_synchronous_call, is_upload, touches_pageable_memory
from stepscope.model.arrays import Ids, Integers, max_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace

_RETURN_NS = 100_000  # a waiting call returns within this of the work's end
_LONG_CALL_NS = 25_000
_FULL_QUEUE = 200


@once_per_trace
def blocking_copies(trace: Trace) -> Ids:
    """The copies that can hold their caller, and whose call had not returned when they began."""
    events, names = trace.events, trace.names
    copies = events.timed(events.of_kind(Kind.COPY))
    copies = copies[events.launch[copies] >= 0]
    launch = events.launch[copies]
    can_block = names.classify(events.name[copies], touches_pageable_memory, bool)
    can_block |= names.classify(events.name[launch], is_synchronous_call, bool)
    can_block &= (events.role[launch] == int(Role.COPY_CALL)) & (events.duration[launch] >= 0)
    return copies[can_block & (events.end(launch) > events.start[copies])]


def waiting_calls(trace: Trace) -> Waits:
    """The waits in runtime calls, on every host thread."""
    events = trace.events
    syncs, copies = events.timed(events.with_role(Role.WAIT)), blocking_copies(trace)
    others = np.flatnonzero((events.duration > _LONG_CALL_NS) & (events.kind == int(Kind.RUNTIME)))
    others = events.timed(others[~np.isin(others, np.append(syncs, events.launch[copies]))])
    # These wait for their stream, even where the copy itself was lost, or ran from a staging buffer after the call.
    is_sync = (events.role[others] == Role.COPY_CALL) & trace.names.classify(
        events.name[others], is_synchronous_call, bool
    )
    syncs = np.append(syncs, others[is_sync])
    start, end = events.start[syncs], events.end(syncs)
    copying = events.launch[copies]
    return (
        Waits.of(start, end, _sync_or_upload(trace, syncs), syncs, issued_by=start, done_by=end)
        + Waits.of(events.start[copying], events.end(copying), _sync_or_upload(trace, copying), copying, work=copies)
        + _stalled_calls(trace, others[~is_sync])
    )


def _sync_or_upload(trace: Trace, calls: Ids) -> Integers:
    """An operator that copies to the device and then waits does so for that copy, even if the copying call returned."""
    events = trace.events
    copies = events.of_kind(Kind.COPY)
    uploads = copies[trace.names.classify(events.name[copies], is_upload, bool)]
    operators = events.operator[uploads]
    in_operator = np.isin(events.operator[calls], operators[operators >= 0]) & (events.role[calls] == Role.WAIT)
    return np.where(in_operator | np.isin(calls, events.launch[uploads]), Why.UPLOAD, Why.SYNC)


def _stalled_calls(trace: Trace, calls: Ids) -> Waits:
    """Calls that were far slower than their kind while the queue was full, or until it had just emptied."""
    events = trace.events
    if not len(calls):
        return Waits.none()
    every = events.timed(events.of_kind(Kind.RUNTIME))
    fastest = -max_by(events.name[every], -events.duration[every], len(trace.names))[events.name[calls]]
    calls = calls[events.duration[calls] > 5 * fastest]
    start, end = events.start[calls], events.end(calls)
    pending, last, last_end = np.zeros(len(calls), np.int64), np.full(len(calls), -1), start
    for stream in streams_of(trace):
        issued = stream.last_issued(start)
        done = np.minimum(np.searchsorted(stream.done, end, "right") - 1, issued)
        pending += issued - done
        is_later = (done >= 0) & (stream.done[done] > last_end)
        last, last_end = np.where(is_later, stream.event[done], last), np.where(is_later, stream.done[done], last_end)
    is_drained = (pending == 0) & (events.role[calls] == Role.ALLOCATION) & (last_end > end - _RETURN_NS)
    why = np.where(is_drained, Why.SYNC, Why.FULL_QUEUE)
    return Waits.of(start, end, why, calls, work=last).take((last >= 0) & ((pending >= _FULL_QUEUE) | is_drained))
