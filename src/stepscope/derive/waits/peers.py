"""Waits for collectives, sends and receives that the host performs, as Gloo does.

`Work.wait()` leaves no event, unless our recorder marked it.
"""

import numpy as np

from stepscope.derive.host_collectives import HostCollectives
from stepscope.derive.launches import CLOCK_SLACK_NS
from stepscope.derive.nesting import nearest
from stepscope.derive.silences import Silences, frames_spanning, within_frames
from stepscope.derive.threads import driving_tracks
from stepscope.derive.waits.evidence import tracking
from stepscope.derive.waits.table import Certainty, Waits, Why
from stepscope.knowledge.python_frames import is_sleep
from stepscope.knowledge.pytorch_names import names_a_wait
from stepscope.model.arrays import UNKNOWN, Ids, Mask, Times, follow, group_numbers, max_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace

_RESUME_NS = 2_000_000  # a thread that waited runs again within this, or within a quarter of its wait on a busy machine
_LONG_SILENCE_NS = 500_000
_LOOKED_BACK = 4
_NEVER = np.iinfo(np.int64).max


def waits_in_transfers(trace: Trace, hosted: HostCollectives) -> Waits:
    """The transfers that a driving thread performs itself."""
    rows = np.flatnonzero(hosted.is_inline)
    event, why = hosted.event[rows], np.where(hosted.is_message[rows], Why.MESSAGE, Why.COLLECTIVE)
    return Waits.of(hosted.blocked_from[rows], trace.events.end(event), why, event, work=event)


def marked_waits(trace: Trace, hosted: HostCollectives) -> Waits:
    """The marked waits for transfers on other threads. What follows the transfer's end is host time."""
    events, rows = trace.events, np.flatnonzero(~hosted.is_inline & (hosted.wait >= 0))
    wait, event = hosted.wait[rows], hosted.event[rows]
    done = np.clip(events.end(event), events.start[wait], events.end(wait))
    return Waits.of(events.start[wait], done, Why.COLLECTIVE, wait, work=event)


def waits_for_collectives(trace: Trace, silences: Silences, hosted: HostCollectives) -> Waits:
    """Waits for transfers that run on threads of their own, found in otherwise unexplained silences."""
    events = trace.events
    is_unmarked = ~hosted.is_inline & (hosted.wait < 0)
    event, call = hosted.event[is_unmarked], hosted.call[is_unmarked]
    if not len(event) or not len(silences := silences.take(_is_between_work(trace, silences))):
        return Waits.none()
    done, issued = events.end(event), np.where(call >= 0, follow(events.start, call), events.start[event])
    needed_by = _needed_by(trace, call)

    place = np.searchsorted(silences.begin, done) - 1
    place = np.where((place >= 0) & (done <= silences.end[place] + CLOCK_SLACK_NS), place, -1)
    is_explained = np.zeros(len(silences) + 1, bool)
    is_explained[place] = True
    earlier = _overrun_silences(silences, ~is_explained[:-1], issued, done, needed_by)
    waited = np.where(place >= 0, done - silences.begin[place], 0)
    place = np.where((earlier >= 0) & ((silences.end - silences.begin)[earlier] > waited), earlier, place)

    rows = np.flatnonzero(place >= 0)
    found, done = silences.take(place[rows]), np.minimum(done[rows], silences.end[place[rows]])
    begin, end = within_frames(trace, np.maximum(found.begin, issued[rows]), found.end, done)
    last_done = max_by(place[rows], done, len(silences))[place[rows]]
    lag = (end - last_done).clip(0)
    fit = tracking(group_numbers(found.site)[0], end - begin, lag)
    is_close = fit.lag <= np.maximum(fit.length // 4, _RESUME_NS)
    follows_call = found.begin <= follow(events.end(np.maximum(call, 0)), rows) + CLOCK_SLACK_NS
    frame = frames_spanning(trace, begin, end)
    frame_names = follow(events.name, frame, 0)
    is_named = trace.names.classify(frame_names, names_a_wait, bool) | _is_in_named_wait(trace, found)
    certainty = np.select(
        [
            is_named | (needed_by[rows] != _NEVER),
            trace.names.classify(frame_names, is_sleep, bool) | fit.refutes,
            is_close | fit.follows,
            follows_call,  # most collectives block, and host work may come straight after one
        ],
        [Certainty.CERTAIN, Certainty.NO, Certainty.CERTAIN, Certainty.LIKELY],
        Certainty.POSSIBLE,
    )
    beside = np.where(frame >= 0, frame, found.before)
    waits = Waits.of(np.minimum(begin, done), done, Why.COLLECTIVE, beside, certainty=certainty, work=event[rows])
    return waits.take(certainty > Certainty.NO)


def untimed_waits(trace: Trace, hosted: HostCollectives, found: Waits) -> Waits:
    """Where the host needed the collectives that ended before it came to wait for them."""
    events, steps = trace.events, trace.steps
    is_left = ~hosted.is_inline & (hosted.call >= 0)
    is_left &= ~np.isin(hosted.event, found.work[found.certainty == Certainty.CERTAIN])
    event, call = hosted.event[is_left], hosted.call[is_left]
    done, needed_by = events.end(event), _needed_by(trace, call)
    step_end = follow(steps.host_end.astype(np.int64), events.step[call], UNKNOWN)
    latest = np.where(needed_by != _NEVER, needed_by, step_end)
    # A call that outlasts its collective lost its core to that collective's thread.
    is_inside = done <= events.end(call)
    inside = Waits.of(events.start[event], done, Why.COLLECTIVE, call, work=event)
    at_latest = Waits.of(latest, latest, Why.COLLECTIVE, call, work=event)
    at_once = Waits.of(done, done, Why.COLLECTIVE, call, certainty=Certainty.POSSIBLE, work=event)
    return inside.take(is_inside) + at_latest.take(done <= latest) + at_once.take(~is_inside & (needed_by == _NEVER))


def _is_between_work(trace: Trace, silences: Silences) -> Mask:
    """A silence that fills an operator or annotation is its work, unless the name says that it waits."""
    events = trace.events
    is_inside = (events.end(silences.before) >= silences.end) & (events.kind[silences.before] != Kind.STEP)
    is_inside &= (silences.after < 0) | (events.kind[silences.before] == Kind.RUNTIME)
    between: Mask = ~is_inside | _is_in_named_wait(trace, silences)
    return between


def _is_in_named_wait(trace: Trace, silences: Silences) -> Mask:
    events, around = trace.events, silences.before
    is_named = trace.names.classify(events.name[around], names_a_wait, bool) & (events.kind[around] != Kind.RUNTIME)
    inside: Mask = (events.end(around) >= silences.end) & (is_named | (events.role[around] == Role.COMMUNICATION))
    return inside


def _needed_by(trace: Trace, calls: Ids) -> Times:
    """A collective that the backward pass starts holds gradients, and so ends before the optimizer's step begins."""
    events = trace.events
    if not len(calls):
        return np.zeros(0, np.int64)
    in_backward = follow(nearest(events, events.with_role(Role.BACKWARD)), calls) >= 0
    updates = events.timed(events.with_role(Role.OPTIMIZER))
    updates = np.sort(events.start[updates[driving_tracks(trace)[events.track[updates]]]])
    return np.where(in_backward, np.append(updates, [_NEVER])[np.searchsorted(updates, events.start[calls])], _NEVER)


def _overrun_silences(silences: Silences, is_free: Mask, issued: Times, done: Times, needed_by: Times) -> Ids:
    """The longest silence that ended before each collective seems to, and yet waited for it; else -1.

    A collective's thread wakes the waiting one before it records its own end, and on a busy machine long before.
    """
    length = silences.end - silences.begin
    long = np.flatnonzero(is_free & (length >= _LONG_SILENCE_NS))
    last = np.searchsorted(silences.end[long], np.minimum(done, needed_by), "right") - 1
    best = np.full(len(done), -1)
    for back in range(_LOOKED_BACK):
        each = follow(long, (last - back).clip(-1))
        fits = (each >= 0) & (silences.begin[each] >= issued)
        fits &= (done > needed_by) | (done - silences.end[each] <= length[each] // 4)
        best = np.where(fits & (length[each] > follow(length, best, 0)), each, best)
    return best
