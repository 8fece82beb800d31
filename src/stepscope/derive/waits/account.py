"""All the waits of the threads that drive the step. The surest evidence is tried first."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope.derive.host_collectives import HostCollectives, host_collectives
from stepscope.derive.launches import Stream, streams_of
from stepscope.derive.memo import once_per_trace
from stepscope.derive.silences import Silences, silences_between_calls, silences_of
from stepscope.derive.threads import driving_tracks
from stepscope.derive.waits.calls import waiting_calls
from stepscope.derive.waits.peers import marked_waits, untimed_waits, waits_for_collectives, waits_in_transfers
from stepscope.derive.waits.polling import polling_loops
from stepscope.derive.waits.silent import waits_for_threads, waits_for_work
from stepscope.derive.waits.table import Certainty, Waits, Why
from stepscope.model.arrays import Mask, follow, sum_by
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind
from stepscope.model.trace import Trace

_MOST_THREADS = 32


@dataclass(frozen=True)
class HostWaits:
    rows: Waits
    others_working: Intervals  # one driving thread was in an operator while another waited

    def blocked(self, chosen: Mask) -> Intervals:
        """When those waits stopped the host. Its threads share one timeline, which stands still only if none works."""
        chosen = chosen & (self.rows.end > self.rows.begin)
        waiting = Intervals.union_of(self.rows.begin[chosen], self.rows.end[chosen])
        return waiting - self.others_working if len(self.others_working.start) else waiting

    @cached_property
    def for_device(self) -> Intervals:
        return self.blocked((self.rows.certainty >= Certainty.LIKELY) & (self.rows.why < Why.COLLECTIVE))

    @cached_property
    def for_peers(self) -> Intervals:
        return self.blocked((self.rows.certainty >= Certainty.LIKELY) & (self.rows.why >= Why.COLLECTIVE))


@once_per_trace
def waits_of(trace: Trace) -> HostWaits:
    hosted, streams = host_collectives(trace), streams_of(trace)
    recorded = (
        waiting_calls(trace) + polling_loops(trace) + waits_in_transfers(trace, hosted) + marked_waits(trace, hosted)
    )
    drives = driving_tracks(trace)[trace.events.track[recorded.event]]
    found = own = recorded.take(drives)
    if streams or not hosted.is_inline.all():
        found = found + waits_for_collectives(trace, _without(silences_of(trace), found), hosted)
        # Each search sees all of these, since one step's silence is judged by those of the others.
        silences = _without(silences_of(trace), found)
        found = _extended(found, waits_for_threads(trace, silences, recorded.take(~drives)))
        found = _extended(found, waits_for_work(trace, silences, streams, Why.SPIN))
        found = _extended(found, waits_for_work(trace, silences, _as_streams(trace, hosted), Why.COLLECTIVE))
    if streams:
        among_operators = waits_for_work(trace, _without(silences_between_calls(trace), found), streams, Why.SPIN)
        found = found + among_operators.take(among_operators.certainty == Certainty.CERTAIN)
    return HostWaits(found + untimed_waits(trace, hosted, found), _others_working(trace, own))


def _without(silences: Silences, waits: Waits) -> Silences:
    """The silences that the waits found so far do not touch, or take only a small part of."""
    taken = Intervals.union_of(waits.begin, waits.end).within(silences.begin, silences.end)
    return silences.take(taken <= (silences.end - silences.begin) // 10)


def _extended(found: Waits, more: Waits) -> Waits:
    """Adds those of `more` that cover time which no equally certain wait covers."""
    is_new = np.ones(len(more), bool)
    for certainty in np.unique(more.certainty).tolist():
        rows, surer = more.certainty == certainty, found.take(found.certainty >= certainty)
        taken = Intervals.union_of(surer.begin, surer.end).within(more.begin[rows], more.end[rows])
        is_new[rows] = taken <= (more.end - more.begin)[rows] // 10
    return found + more.take(is_new)


def _as_streams(trace: Trace, hosted: HostCollectives) -> list[Stream]:
    """Collectives take whichever thread is free, so those of all threads count as one stream."""
    events, rows = trace.events, np.flatnonzero(~hosted.is_inline & (hosted.call >= 0) & (hosted.wait < 0))
    rows = rows[np.argsort(events.end(hosted.event[rows]), kind="stable")]
    issued = np.minimum.accumulate(follow(events.start, hosted.call[rows])[::-1])[::-1]
    return [Stream(hosted.event[rows], issued, events.end(hosted.event[rows]))] if len(rows) else []


def _others_working(trace: Trace, waits: Waits) -> Intervals:
    events, working = trace.events, Intervals.none()
    waiter, is_operator = events.track[waits.event], events.kind == int(Kind.OP)
    tracks = np.flatnonzero(driving_tracks(trace))
    if len(tracks) > _MOST_THREADS:
        tracks = tracks[np.argsort(-sum_by(events.track, is_operator, len(trace.tracks))[tracks])[:_MOST_THREADS]]
    for track in tracks.tolist():
        own, others = (
            Intervals.union_of(waits.begin[each], waits.end[each]) for each in (waiter == track, waiter != track)
        )
        if others.length:
            rows = np.flatnonzero(is_operator & (events.track == track))
            rows = events.timed(rows[follow(events.kind, events.parent[rows], 0) != int(Kind.OP)])
            working |= events.covered(rows[others.within(events.start[rows], events.end(rows)) > 0]) - own
    return working
