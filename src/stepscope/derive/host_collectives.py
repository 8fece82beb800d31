"""The collectives, sends and receives that a host thread performs, and the calls that asked for them."""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.memo import once_per_trace
from stepscope.derive.nesting import outermost
from stepscope.derive.silences import quiet_since
from stepscope.derive.threads import driving_tracks
from stepscope.knowledge import collectives as producers
from stepscope.knowledge.recorded_labels import WAIT, WORK_KEY
from stepscope.model.arrays import Ids, Mask, Times, follow, max_by
from stepscope.model.kinds import Kind, Operation, Role
from stepscope.model.trace import Trace

_AT_ONCE_NS = 200_000  # from posting a message to waiting for it, in a call that does both


@dataclass(frozen=True)
class HostCollectives:
    """One row per collective or message, sorted by start."""

    event: Ids
    call: Ids  # the operator that asked for it, or -1
    is_inline: Mask  # it is on a thread that drives the step
    is_message: Mask  # a send or a receive
    # A message's event lasts from its posting until the program has waited for it, whatever it did in between. That of
    # a collective on device tensors begins with a wait for the device.
    blocked_from: Times
    posted: Times  # a message can be on its way before its own event starts, from that of its call
    wait: Ids  # the `Work.wait` for it, which only our recorder marks; else -1


@once_per_trace
def host_collectives(trace: Trace) -> HostCollectives:
    events, names = trace.events, trace.names
    calls = events.timed(events.with_role(Role.COMMUNICATION))
    operation = names.classify(events.name[calls], producers.operation_of)
    is_message = (operation == Operation.SEND) | (operation == Operation.RECEIVE)
    if trace.devices:
        runs_here = names.classify(events.name[calls], producers.runs_on_host, bool)
    else:
        runs_here = ~names.classify(events.name[calls], producers.only_enqueues, bool)
        # Messages that are in flight together only seem to nest.
        is_span = is_message & names.classify(events.name[calls], producers.runs_on_host, bool)
        runs_here &= is_span | np.isin(calls, outermost(events, calls[runs_here & ~is_span]))
    order = np.flatnonzero(runs_here)[np.argsort(events.start[calls[runs_here]], kind="stable")]
    event, start = calls[order], events.start[calls[order]]

    driving = driving_tracks(trace)
    asks = ~runs_here & driving[events.track[calls]] & (events.kind[calls] == Kind.OP) & (operation != Operation.NONE)
    call = np.full(len(event), -1)
    for kind in (False, True) if len(event) else ():
        own = is_message[order] == kind
        call[own] = _callers(trace, calls[asks & (is_message == kind)], start[own])

    is_inline = driving[events.track[event]]
    syncs = events.timed(events.with_role(Role.WAIT)) if len(event) else event
    syncs = syncs[np.isin(events.parent[syncs], event[~is_inline])]
    by_id = np.argsort(event)
    holder = by_id[np.searchsorted(event[by_id], events.parent[syncs])]
    blocked_from = np.maximum(start, max_by(holder, events.end(syncs), len(event)))
    spans = np.flatnonzero(is_inline & is_message[order])
    since = quiet_since(trace, events.end(event[spans]))
    posted_by = np.maximum(start[spans], follow(events.end(call.clip(0)), np.where(call[spans] >= 0, spans, -1), 0))
    blocked_from[spans] = np.where(since > posted_by, since, start[spans])
    wait = _recorded_waits(trace, event)
    waited_from = follow(events.start, wait[spans], 0)
    is_at_once = waited_from <= posted_by + _AT_ONCE_NS
    waited_from = np.where(is_at_once, start[spans], np.minimum(waited_from, events.end(event[spans])))
    blocked_from[spans] = np.where(wait[spans] >= 0, waited_from, blocked_from[spans])
    posted = blocked_from.copy()
    is_in_call = (call[spans] >= 0) & (start[spans] <= events.end(call[spans]))
    posted[spans] = np.where(is_in_call, events.start[call[spans]], start[spans])
    return HostCollectives(event, call, is_inline, is_message[order], blocked_from, posted, wait)


def _recorded_waits(trace: Trace, transfers: Ids) -> Ids:
    events, name = trace.events, trace.names.find(WAIT) if len(transfers) else -1
    if name < 0:
        return np.full(len(transfers), -1)
    waits = events.timed(np.flatnonzero(events.name == name))
    numbers, wanted = (trace.arguments.integers(events, rows, WORK_KEY) for rows in (waits, transfers))
    order = np.argsort(numbers, kind="stable")
    found = follow(order, np.searchsorted(numbers[order], wanted, "right") - 1)
    return np.where((wanted >= 0) & (follow(numbers, found) == wanted), follow(waits, found), -1)


def _callers(trace: Trace, calls: Ids, starts: Times) -> Ids:
    """The last call before each start. Where every call has one start, they pair in order, as the queue runs them."""
    events = trace.events
    calls = calls[~np.isin(calls, events.parent[calls])]
    calls = calls[np.argsort(events.start[calls], kind="stable")]
    if len(calls) == len(starts) and (events.start[calls] <= starts).all():
        return calls
    return follow(calls, np.searchsorted(events.start[calls], starts, "right") - 1)
