"""Waits that leave no event: a spin on memory that the device writes, or a lock held by a thread that waits itself."""

from dataclasses import dataclass, replace

import numpy as np

from stepscope.derive.launches import CLOCK_SLACK_NS, Stream
from stepscope.derive.silences import SHORTEST_NS, Silences, frames_spanning, within_frames
from stepscope.derive.waits.evidence import USUAL_SHARE, certainty_of, tracking
from stepscope.derive.waits.table import Certainty, Waits, Why
from stepscope.knowledge.python_frames import is_blocking_frame, is_sleep
from stepscope.model.arrays import (
    UNKNOWN,
    Array,
    Ids,
    Mask,
    Times,
    earlier_equals,
    follow,
    group_numbers,
    median_by,
    sum_by,
)
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace

_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class _Causes:
    """For each silence, something that ended in it, and so may have ended it."""

    row: Ids  # -1 for none
    done: Times  # when it ended
    key: Array  # equal for the same thing in another step
    next_done: Times  # when the next such thing ended


def waits_for_threads(trace: Trace, silences: Silences, theirs: Waits) -> Waits:
    """`theirs` are the waits of the threads that do not drive the step."""
    theirs = theirs.take((theirs.end - theirs.begin >= SHORTEST_NS) & (theirs.why != Why.FULL_QUEUE))
    if not len(theirs):
        return theirs
    theirs = theirs.take(np.argsort(theirs.end, kind="stable"))
    place = np.searchsorted(theirs.end, silences.end + CLOCK_SLACK_NS, "right") - 1
    causes = _Causes(place, theirs.end[place], theirs.why[place], np.full(len(place), _NEVER))
    waits = _judged(trace, silences, causes, Why.THREAD)
    awaited = theirs.take(waits.work)
    certainty = np.minimum(waits.certainty, awaited.certainty)
    return replace(waits, certainty=certainty, work=awaited.work, issued_by=awaited.issued_by, done_by=awaited.done_by)


def waits_for_work(trace: Trace, silences: Silences, streams: list[Stream], why: Why) -> Waits:
    """Each silence is tried with the last stream to run out of work in it, and with the last work to end in it."""
    if not streams or not len(silences):
        return Waits.none()
    drained, latest = (np.full((4, len(silences)), [[-1], [UNKNOWN], [0], [_NEVER]]) for _ in range(2))
    for number, stream in enumerate(streams):
        place = stream.last_done(silences.begin, silences.end)
        rows = np.flatnonzero((place >= 0) & (stream.done[place] > silences.begin))
        place = place[rows]
        behind = stream.last_issued(silences.begin[rows]) - place
        next_done = np.where(behind > 0, stream.done[np.minimum(place + 1, len(stream.done) - 1)], _NEVER)
        found = np.stack([stream.event[place], stream.done[place], behind * len(streams) + number, next_done])
        for best, counts in ((drained, behind == 0), (latest, behind >= 0)):
            is_later = counts & (found[1] > best[1, rows])
            best[:, rows[is_later]] = found[:, is_later]
    waits = _judged(trace, silences, _Causes(*drained), why)
    is_open = ~np.isin(np.arange(len(silences)), np.searchsorted(silences.begin, waits.begin, "right") - 1)
    latest[0, ~is_open | (latest[0] == drained[0])] = -1
    return waits + _judged(trace, silences, _Causes(*latest), why)


def _judged(trace: Trace, silences: Silences, causes: _Causes, why: Why) -> Waits:
    """The silences that waited for their cause, whose `row` is returned as the work. The lag after it is host time."""
    events = trace.events
    rows = np.flatnonzero((causes.row >= 0) & (causes.done > silences.begin + SHORTEST_NS // 2))
    if not len(rows):
        return Waits.none()
    done = np.minimum(causes.done[rows], silences.end[rows])
    begin, end, frame = _narrowed(trace, silences.begin[rows], silences.end[rows], done)
    has_frame = frame >= 0
    is_blocked, is_asleep = (
        has_frame & trace.names.classify(follow(events.name, frame, 0), test, bool)
        for test in (is_blocking_frame, is_sleep)
    )
    window = np.minimum(np.minimum(causes.next_done[rows], end + (end - begin)) - done, end - begin)
    # Few things but a wait for another thread explain a thread that is idle until just after that one is done.
    window = window * np.where(is_blocked, 3, 1) * (4 if why == Why.THREAD else 1)
    # A program that has just waited for the device does not ask to wait again; one that worked beside it does.
    precedes_a_sync = _precedes_a_sync(trace, end)
    before = silences.before[rows]
    is_named = (has_frame & ~is_blocked) | ((events.end(before) >= end) & (events.kind[before] != Kind.STEP))
    may_go_on = (causes.next_done[rows] == _NEVER) & ~is_named & ~precedes_a_sync
    unseen_work = may_go_on * (0.8 if why == Why.THREAD else 0.5)

    certainty = np.zeros(len(rows), np.int64)
    # A first or last step can have other neighbours, and two stretches of one step the same.
    for site, least in ((silences.site, 1), (silences.entry, 3), (_by_turn(trace, silences), 3)):
        group, firsts = group_numbers(site[rows], causes.key[rows])
        length = silences.end - silences.begin
        share = sum_by(group, length[rows], len(firsts))[group] / sum_by(site, length, site.max() + 1)[site[rows]]
        fit = tracking(group, end - begin, end - done)
        judged = certainty_of(fit, median_by(group, window, len(firsts))[group], unseen_work)
        counts = (share >= USUAL_SHARE) & (np.bincount(group)[group] >= least)
        counts &= (end - done <= 3 * fit.lag + SHORTEST_NS) | (end - done <= done - begin)
        certainty = np.maximum(certainty, judged * counts)
    if why == Why.THREAD:
        certainty[is_blocked & (certainty > Certainty.NO)] = Certainty.CERTAIN
    certainty[(certainty == Certainty.LIKELY) & precedes_a_sync] = Certainty.POSSIBLE
    certainty[is_asleep & (certainty < Certainty.CERTAIN)] = Certainty.NO
    event = np.where(has_frame, frame, before)
    return Waits.of(begin, done, why, event, certainty=certainty, work=causes.row[rows]).take(certainty > Certainty.NO)


def _narrowed(trace: Trace, begin: Times, end: Times, done: Times) -> tuple[Times, Times, Ids]:
    """Where Python frames show that most of a silence was other code, the part around `done`, and the frame that is it.

    A short part is one turn of a loop, and the whole loop is the wait.
    """
    first, last = within_frames(trace, begin, end, done)
    frame = frames_spanning(trace, first, last)
    is_blocked = (frame >= 0) & trace.names.classify(follow(trace.events.name, frame, 0), is_blocking_frame, bool)
    is_part = (last - first >= (end - begin) // 4) | is_blocked
    return np.where(is_part, first, begin), np.where(is_part, last, end), np.where(is_part, frame, -1)


def _by_turn(trace: Trace, silences: Silences) -> Ids:
    """Sites that tell a step's first silence at one place from its second, and so on."""
    step = np.searchsorted(trace.steps.host_start, silences.begin, "right")
    turn = earlier_equals(group_numbers(silences.site, step)[0])
    return group_numbers(silences.site, turn)[0]


def _precedes_a_sync(trace: Trace, times: Times) -> Mask:
    events = trace.events
    syncs = np.sort(events.start[events.timed(events.with_role(Role.WAIT))])
    launches = np.sort(events.start[events.timed(events.with_role(Role.LAUNCH))]) if len(syncs) else syncs
    next_sync, next_launch = (np.append(each, [_NEVER])[np.searchsorted(each, times)] for each in (syncs, launches))
    return (next_sync < next_launch) & (next_sync < times + 10 * SHORTEST_NS)
