"""Loops that ask the runtime whether work is done, until it is."""

import numpy as np

from stepscope.derive.launches import CLOCK_SLACK_NS, streams_of
from stepscope.derive.silences import SHORTEST_NS
from stepscope.derive.threads import polls_of
from stepscope.derive.waits.evidence import USUAL_SHARE, tracking
from stepscope.derive.waits.table import Certainty, Waits, Why
from stepscope.model.arrays import UNKNOWN, Ids, Integers, group_numbers, is_any
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace

_MANY_POLLS, _TIGHT_NS = 10, 300_000
_VISIBLE_NS = 200_000  # a poll can miss work that ended this long before it


def polling_loops(trace: Trace) -> Waits:
    """A loop, on any host thread, waited if work ended between its last failed poll and its final one."""
    events = trace.events
    first, failed, last, polls = _loops(trace)
    begin, end = events.start[first], events.end(last)
    work, done = np.full(len(first), -1), np.full(len(first), UNKNOWN)
    is_drained = np.zeros(len(first), bool)
    for stream in streams_of(trace) if len(first) else ():
        place = stream.last_done(begin, end)
        fits = (place >= 0) & (stream.done[place] > np.maximum(events.start[failed] - _VISIBLE_NS, begin))
        drains = place == stream.last_issued(begin)
        is_better = fits & ((drains > is_drained) | ((drains == is_drained) & (stream.done[place] > done)))
        work, done = np.where(is_better, stream.event[place], work), np.where(is_better, stream.done[place], done)
        is_drained = np.where(is_better, drains, is_drained)
    # Nothing else is done in a tight loop. Between slower polls the thread may work, and only ask now and then.
    is_tight = (polls >= _MANY_POLLS) & (end - begin <= polls * _TIGHT_NS)
    site, _ = group_numbers(events.track[first], events.name[first])
    usually_ends = np.bincount(site, (work >= 0) * (end - begin)) >= USUAL_SHARE * np.bincount(site, end - begin)
    found = np.flatnonzero((work >= 0) & (is_tight | usually_ends[site]))
    begin, end, done = begin[found], end[found], np.minimum(done, end)[found]
    # Behind a busy stream some work ends between any two polls, so there the loop must also follow that work.
    fit = tracking(group_numbers(site[found], is_drained[found])[0], end - begin, end - done)
    is_certain = (is_tight | is_drained)[found] | fit.follows
    certainty = np.select([is_certain, fit.refutes], [Certainty.CERTAIN, Certainty.NO], Certainty.LIKELY)
    waits = Waits.of(begin, done, Why.POLL, first[found], certainty=certainty, work=work[found])
    return waits.take(certainty > Certainty.NO)


def _loops(trace: Trace) -> tuple[Ids, Ids, Ids, Integers]:
    """The first poll, the last but one, the last and their number, for each run that no other work interrupts."""
    events, polls = trace.events, polls_of(trace)
    if not len(polls):
        return polls, polls, polls, polls
    is_poll, is_polling = np.zeros(len(events), bool), np.zeros(len(trace.tracks), bool)
    is_poll[polls], is_polling[events.track[polls]] = True, True
    interrupts = is_any(events.kind, *map(int, (Kind.STEP, Kind.PHASE, Kind.ANNOTATION, Kind.OP)))
    interrupts |= (events.kind == int(Kind.RUNTIME)) & (events.role != int(Role.NONE))
    wrappers = events.parent[polls]
    wrappers = wrappers[wrappers >= 0]
    interrupts[wrappers[events.duration[wrappers] < events.duration[polls].max() + CLOCK_SLACK_NS]] = False
    rows = events.order[((is_poll | interrupts) & is_polling[events.track])[events.order]]
    continues = np.zeros(len(rows) + 1, bool)
    continues[1:-1] = is_poll[rows[:-1]] & is_poll[rows[1:]] & (np.diff(events.track[rows]) == 0)
    first, last = np.flatnonzero(~continues[:-1] & continues[1:]), np.flatnonzero(continues[:-1] & ~continues[1:])
    is_long = events.start[rows[last]] - events.start[rows[first]] >= SHORTEST_NS
    return rows[first[is_long]], rows[last[is_long] - 1], rows[last[is_long]], (last - first + 1)[is_long]
